"""torch's optimisers with preconditioned Langevin noise, fused into one pass over memory.

    θ ← (torch's update) + sigma · sqrt(lr · P) · ξ,    ξ ~ N(0, I)

as in Bras, "Langevin algorithms for very deep Neural Networks". `foreach`, `fused` and `capturable`
are accepted, but the step is always fused and can always be captured. As in torch, `fused=True`
makes `GradScaler` leave unscaling and skipping to the step.

`SGLD` and `SGHMC` are samplers in the same kernels.
"""

from ._adadelta import LangevinAdadelta
from ._adam import LangevinAdam, LangevinAdamW
from ._noise import layer_langevin
from ._rmsprop import LangevinRMSprop
from ._samplers import SGHMC, SGLD
from ._schedulers import SigmaScheduler, TemperatureScheduler
from ._sgd import LangevinSGD

__all__ = [
    "SGHMC",
    "SGLD",
    "LangevinAdadelta",
    "LangevinAdam",
    "LangevinAdamW",
    "LangevinRMSprop",
    "LangevinSGD",
    "SigmaScheduler",
    "TemperatureScheduler",
    "layer_langevin",
]
