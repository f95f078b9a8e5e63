from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

MAX_ITERATIONS: int
MAX_BLOCK_ROWS: int
has_openmp: bool

def connect(**objects: Any) -> None: ...
def list_cpu_backends() -> list[str]: ...
def get_cpu_backend() -> str: ...
def select_cpu_backend(name: str) -> None: ...
def add_cpu_backend(name: str, kernels: int) -> None: ...
def get_cuda_error(device: int) -> str: ...
def permute_groups(
    keys: Tensor, values: Tensor, size: int, axis: int, inverse: bool
) -> Tensor | None: ...
def normalize_weight(
    weight: Tensor, u: Tensor, v: Tensor, axis: int, iterations: int, eps: float
) -> tuple[Tensor, Tensor] | None: ...
def differentiate_weight(
    weight: Tensor, grad: Tensor, saved: Tensor, axis: int
) -> Tensor | None: ...
def step_tensors(
    rule: str,
    configs: Sequence[Any],
    group_sizes: list[int],
    params: list[Tensor],
    grads: list[Tensor],
    steps: list[Tensor],
    states: list[Tensor],
    indices: list[int],
    offsets: list[int],
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> list[int]: ...

class StepPlan:
    def run(
        self,
        rule: str,
        configs: Sequence[Any],
        param_groups: list[dict[str, Any]],
        states: Mapping[Tensor, Any],
        records: Sequence[Any],
        indices: list[int],
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
        fusion: Any,
    ) -> bool | None: ...

class Sum:
    ROWS: ClassVar[Sum]
    COLUMNS: ClassVar[Sum]
    DIAGONAL: ClassVar[Sum]
    ALL: ClassVar[Sum]

class Method:
    RESCALE: ClassVar[Method]
    NEAREST: ClassVar[Method]

class LineEntry:
    def __init__(
        self, sum: Sum, rank: int, groups: int, eps: float, squares: bool, disjoint_patterns: bool
    ) -> None: ...

class LineCall:
    unsupported: list[int]
    def launch(self) -> bool: ...
    def reflect(
        self,
        weights: Sequence[Tensor],
        starts: Sequence[Tensor | None],
        momenta: Sequence[Tensor | None],
        preconditioners: Sequence[Tensor | None],
        noise_variances: Sequence[float | Tensor],
    ) -> bool: ...

class LinePlan:
    def __init__(
        self, entries: Sequence[LineEntry] | None, method: Method, equality: bool
    ) -> None: ...

def project_lines(arguments: Any, skip: Tensor | None) -> bool: ...
def describe_lines(
    arguments: Any, skip: Tensor | None = None, measure: bool = True
) -> LineCall: ...

class OperatorCall:
    irregular: list[int]
    has_overlap: bool
    def get_addresses(self) -> bytes: ...
    def launch(self, config: Any, limits: Any, norms: Tensor, groups: Tensor) -> list[int]: ...

class OperatorPlan:
    def add_operator(self, operator: Any, gather: int, can_defer: bool) -> None: ...
    def describe(
        self,
        weights: list[Tensor],
        vectors: list[Tensor],
        blocks: list[Tensor],
        step_count: Tensor | None,
        skip: Tensor | None,
    ) -> OperatorCall: ...

class OrthogonalTask:
    RESTORE: ClassVar[OrthogonalTask]
    BOUND: ClassVar[OrthogonalTask]

class OrthogonalPlan:
    def __init__(self, limits: Any) -> None: ...
    def add_layer(
        self,
        index: int,
        group_count: int,
        lags: list[int],
        phases: list[int],
        tables: list[list[float]],
    ) -> None: ...
    def run(
        self,
        task: OrthogonalTask,
        weights: list[Tensor],
        indices: list[int],
        caps: Tensor,
        results: Tensor,
    ) -> list[int]: ...
    def correct(
        self, weights: list[Tensor], indices: list[int], gradients: list[Tensor]
    ) -> list[int]: ...

class ModelSnapshot:
    def __init__(
        self, kinds: Mapping[type, Any], model: nn.Module, is_exhaustive: bool
    ) -> None: ...
    def matches(self, model: nn.Module) -> bool: ...

class PlanCache:
    def __init__(self, kinds: Mapping[type, Any]) -> None: ...
    def store(self, layers: Any, options: Any, plan: Any) -> None: ...
    def run(self, layers: Any, max_norm: Any, options: Any) -> Tensor | None: ...
