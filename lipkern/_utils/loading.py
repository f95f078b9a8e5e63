"""Imports the modules that register ops, layer kinds, projections and rules."""

import importlib
import pkgutil
from collections.abc import Iterable


def import_submodules(root: str, packages: Iterable[str]) -> None:
    for name in packages:
        package = importlib.import_module(f".{name}", root)
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f".{module.name}", package.__name__)
