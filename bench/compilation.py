"""The `torch.compile` settings of the baselines."""

from collections.abc import Callable

import torch

# Each distinct shape or model is one more graph of the same function.
_MAX_GRAPH_COUNT = 1024


def compile_static[F: Callable](function: F) -> F:
    """Compiles one graph for each distinct set of shapes."""
    return _compile(function, dynamic=False)


def compile_dynamic[F: Callable](function: F) -> F:
    """Compiles a few graphs for all shapes, with parallel loops even if the first one is small."""
    return _compile(function, dynamic=True, options={"cpp.dynamic_threads": True})


def _compile[F: Callable](function: F, dynamic: bool, options: dict | None = None) -> F:
    config = torch._dynamo.config
    config.recompile_limit = config.accumulated_recompile_limit = _MAX_GRAPH_COUNT
    return torch.compile(function, fullgraph=True, dynamic=dynamic, options=options)


def is_eager(implementation: str) -> bool:
    """`implementation` is the name of a projection's or a step's baseline."""
    return implementation.rpartition("/")[2] in ("loop", "foreach", "batched")
