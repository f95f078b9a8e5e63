"""What the Langevin optimisers share: the `torch.optim` contract around a step plan."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar, Self, override

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT
from torch.utils.hooks import RemovableHandle

from .._constraint.attachment import AttachedProjection
from .._core.layout import FLOAT_DTYPES
from .._core.rule_config import NON_NEGATIVE, RuleConfig, check_number
from .._distributed.fsdp import refuse_fsdp1
from .._distributed.ranks import Ranks
from .._distributed.zero import watch_for_zero
from .._utils.compat import disable_dynamo
from ._plan import Group, StepPlan, list_parameters
from ._seeds import fill_seeds, renew_seeds
from ._state import copy_saved_state

REQUIRED: Any = inspect.Parameter.empty
"""The default of a required keyword whose error message gives advice."""


class LangevinOptimizer(Optimizer):
    _config_type: ClassVar[type[RuleConfig]]
    _identifying_option: ClassVar[str]
    """An option that no other kind of optimiser has in its checkpoints."""
    _unseeded_indices: tuple[int, ...] = ()
    """The indices of the groups that were created without a seed."""

    def __init__(self, params: ParamsT, process_group: Any, **defaults: Any) -> None:
        if defaults.get("sigma") is REQUIRED:
            raise TypeError(
                f"{type(self).__name__}() requires the keyword argument sigma, since no value "
                "suits all models. sigma=0 is torch's optimiser. For a deep network that is slow to"
                " start, try sigma=1e-3 for the first 5% of the steps (see SigmaScheduler), and "
                "compare with sigma=0 on held-out data"
            )
        if defaults.get("fused") and defaults.get("foreach"):
            raise RuntimeError("fused and foreach cannot both be True")
        self.process_group = process_group
        self._initialize_transient_state()
        super().__init__(params, defaults)

    def _initialize_transient_state(self) -> None:
        self._plan = StepPlan()
        self._used_seeds: list[int | None] = []
        self._projections: OrderedDict[int, AttachedProjection] = OrderedDict()
        self._zero_watch: RemovableHandle | None = None
        self._zero_parameters: list[Tensor] = []

    @property
    def process_group(self) -> Any:
        """The group that was passed in. Set it again after unpickling."""
        return self._ranks.group

    @process_group.setter
    def process_group(self, group: Any) -> None:
        self._ranks = Ranks(group)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler then sets `grad_scale` and `found_inf`, and leaves both jobs to the kernel."""
        return bool(self.defaults.get("fused"))

    def _check_group(self, group: Group) -> None:
        if group.get("differentiable"):
            raise ValueError("differentiable=True is not supported: the step is one fused kernel")
        check_number("lr", group["lr"], NON_NEGATIVE)
        check_number(option := self._config_type.noise_option, group[option], NON_NEGATIVE)
        group["seed"] = self._config_type.from_group(group).seed

    @override
    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        self._config_type.check_flags(group)
        self._check_group(group)
        for param in group["params"]:
            if param.dtype not in FLOAT_DTYPES:
                raise TypeError(
                    f"parameters must be float32, float64, bfloat16 or float16, got {param.dtype}"
                )
        refuse_fsdp1(group["params"])
        if group["seed"] is None:
            self._unseeded_indices += (len(self.param_groups),)
        self.param_groups.append(group)
        self._zero_watch = self._zero_watch or watch_for_zero(self, LangevinOptimizer._join_zero)

    def _join_zero(self, zero: Optimizer) -> None:
        """Indexes the parameters as ZeRO does, so that the noise is the same at any world size."""
        if not self._zero_parameters:  # ZeRO loads state without calling load_state_dict here.
            zero.register_load_state_dict_post_hook(lambda _: self._accept_state())
        self._zero_parameters = list_parameters(zero.param_groups)
        indices = {param: i for i, param in enumerate(self._zero_parameters)}
        self._plan.global_indices = [indices[p] for p in list_parameters(self.param_groups)]

    def _register_projection(self, projection: AttachedProjection) -> RemovableHandle | None:
        """Makes it part of the step, unless a subclass's `step` may write weights afterwards."""
        if inspect.unwrap(type(self).step) is not inspect.unwrap(LangevinOptimizer.step):
            return None
        handle = RemovableHandle(self._projections)
        self._projections[handle.id] = projection
        return handle

    def _accept_state(self) -> None:
        self._plan.history.reset(list_parameters(self.param_groups), self.state)
        self._used_seeds = [group["seed"] for group in self.param_groups]

    def _was_rewound(self) -> bool:
        return self._plan.history.was_rewound(list_parameters(self.param_groups), self.state)

    @override
    def __getstate__(self) -> dict[str, Any]:
        self._adapt_state()
        attributes = {"_ranks": self._ranks, "_unseeded_indices": self._unseeded_indices}
        return super().__getstate__() | attributes

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy draws its own seed for each group that was created without one."""
        result = memo[id(self)] = type(self).__new__(type(self))
        result.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        for index, group in enumerate(result.param_groups):
            if index in self._unseeded_indices:
                group["seed"] = None
        return result

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_plan" not in vars(self):
            self._initialize_transient_state()
            self._accept_state()

    @override
    def state_dict(self) -> dict[str, Any]:
        self._adapt_state()
        saved = super().state_dict()
        if self._was_rewound():  # The seeds that the next step will use.
            renew_seeds(saved["param_groups"], self._used_seeds)
        return saved

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes a checkpoint of the `torch.optim` counterpart. Options it lacks are kept."""
        # torch would cast the state to each parameter's dtype. So the last pre-hook removes the
        # state from the checkpoint, and the first post-hook installs it.
        state: dict[Tensor, Any] = {}
        has_seeds = False

        def extract_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            nonlocal has_seeds
            sizes = [len(group["params"]) for group in self.param_groups]
            if sizes != (saved_sizes := [len(group["params"]) for group in saved["param_groups"]]):
                raise ValueError(
                    f"the checkpoint has parameter groups of sizes {saved_sizes}, "
                    f"but this optimiser has {sizes}"
                )
            has_seeds = all(group.get("seed") is not None for group in saved["param_groups"])
            groups = list(map(self._merge_group, self.param_groups, saved["param_groups"]))
            keys, params = list_parameters(groups), list_parameters(self.param_groups)
            for index, (key, param) in enumerate(zip(keys, params, strict=True)):
                if key in saved["state"]:
                    state[param] = copy_saved_state(param, saved["state"][key], index)
            known = set(keys)
            rest = {key: value for key, value in saved["state"].items() if key not in known}
            return {**saved, "state": rest, "param_groups": groups}

        def install_state(_: Optimizer) -> None:
            self.state.update(state)
            if has_seeds:  # A resumed run repeats its noise on purpose.
                self._accept_state()

        with (
            self.register_load_state_dict_pre_hook(extract_state),
            self.register_load_state_dict_post_hook(install_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _merge_group(self, current: Group, saved: Group) -> Group:
        if (option := self._identifying_option) not in saved:
            raise ValueError(
                f"the checkpoint is from another kind of optimiser: it has no {option!r}"
            )
        group = {**current, **saved}
        if group["seed"] is None:
            group["seed"] = current["seed"]
        self._check_group(group)
        return group

    @override
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Updates every parameter that has a gradient, and returns the closure's result."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update_parameters()
        return loss

    def _adapt_state(self) -> None:
        """Updates the state after the groups' options were edited."""

    def _prepare_correction(self) -> Callable[[], None] | None:
        """Returns any stage between the update and the projections, which then are not fused."""
        return None

    # The step is already fused, so a compiler would only add guards.
    @disable_dynamo
    def _update_parameters(self) -> None:
        self._adapt_state()
        if self._zero_watch:
            self._zero_watch = self._zero_watch.remove()  # type: ignore[func-returns-value]
        groups, create_config = self.param_groups, self._config_type.from_group
        fill_seeds(groups, self._config_type.noise_option, self._ranks, self._zero_parameters)
        configs = list(map(create_config, groups))
        scaling = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        projections = list(self._projections.values())
        correct = self._prepare_correction()
        fusion = projections[0].get_fusion() if projections and not correct else None
        is_fused = self._plan.run_native(configs, groups, self.state, *scaling, fusion)
        if is_fused is None:
            if self._was_rewound():
                renew_seeds(groups, self._used_seeds)
                self._accept_state()
                configs = list(map(create_config, groups))
            self._plan.run_general(configs, groups, self.state, *scaling)
        self._used_seeds = [config.seed for config in configs]
        if correct:
            correct()
        for i, projection in enumerate(projections):
            projection.run(scaling[1], is_fused and i == 0)
