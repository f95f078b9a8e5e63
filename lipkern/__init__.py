"""Fused Lipschitz caps and Layer Langevin optimisers for PyTorch."""

import pkgutil

# Run from a checkout, Python finds this directory before the installed copy with the extension.
__path__ = pkgutil.extend_path(__path__, __name__)

from . import nn, optim
from ._backends.dispatch import connect_extension
from ._certify import Certificate, certify, register_bound
from ._constraint.constraint import Constraint
from ._constraint.functional import operator_norm, operator_norms, project_
from ._layers.batch_norm import BATCH_NORM
from ._layers.convolution import CONV
from ._layers.custom import Weight, register_layer
from ._projections.convergence import ConvergenceWarning
from ._projections.metrics import Metrics
from ._utils.loading import import_submodules

__version__ = "0.1.0"

__all__ = [
    "BATCH_NORM",
    "CONV",
    "Certificate",
    "Constraint",
    "ConvergenceWarning",
    "Metrics",
    "Weight",
    "certify",
    "nn",
    "operator_norm",
    "operator_norms",
    "optim",
    "project_",
    "register_bound",
    "register_layer",
]

# Explicit calls, since an import statement may be lazy (PEP 810).
connect_extension()
import_submodules(__name__, ["_ops", "_layers", "optim"])
