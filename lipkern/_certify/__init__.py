"""A proven Lipschitz bound for a whole network. docs/certify.md has the proofs."""

from .api import certify
from .certificate import Certificate
from .registry import register_bound

__all__ = ["Certificate", "certify", "register_bound"]
