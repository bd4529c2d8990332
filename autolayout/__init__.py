"""Makes PyTorch calls fast for the memory layout that their tensors really have."""

import gc as _gc
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from autolayout.errors import AutolayoutWarning, MemoryLimitError, PlanMissError

if _TYPE_CHECKING:
    from autolayout import compat
    from autolayout import numpy as numpy  # `import *` must not hide the real one.
    from autolayout.contraction.api import einsum
    from autolayout.contraction.backend import array, tensordot, transpose
    from autolayout.engine.statistics import stats
    from autolayout.engine.store.sharing import export_plans, import_plans
    from autolayout.explaining import explain
    from autolayout.functions.api import dispatch
    from autolayout.patching import patch
    from autolayout.settings import configure

__all__ = [
    "AutolayoutWarning",
    "MemoryLimitError",
    "PlanMissError",
    "array",
    "compat",
    "configure",
    "dispatch",
    "einsum",
    "explain",
    "export_plans",
    "import_plans",
    "patch",
    "stats",
    "tensordot",
    "transpose",
]

# Names load on first use, so that `autolayout --help` does not wait for torch.
_HOMES = {
    "array": "contraction.backend",
    "configure": "settings",
    "dispatch": "functions.api",
    "einsum": "contraction.api",
    "explain": "explaining",
    "export_plans": "engine.store.sharing",
    "import_plans": "engine.store.sharing",
    "patch": "patching",
    "stats": "engine.statistics",
    "tensordot": "contraction.backend",
    "transpose": "contraction.backend",
}


def __getattr__(name: str) -> object:
    if name in ("compat", "numpy"):
        return _import_module(f"autolayout.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'autolayout' has no attribute {name!r}")
    # Importing makes no garbage, yet would set off a collection that walks all of torch.
    collecting = _gc.isenabled()
    _gc.disable()
    try:
        value = globals()[name] = getattr(_import_module(f"autolayout.{_HOMES[name]}"), name)
    finally:
        if collecting:
            _gc.enable()
    return value


def __dir__() -> list[str]:
    return list(__all__)
