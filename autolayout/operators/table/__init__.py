"""The operators that are tuned. Each file of this folder lists some in `OPERATORS`."""

import importlib
import pkgutil

from autolayout.operators.site import Operator

TABLE: dict[str, Operator] = {
    operator.name: operator
    for module in pkgutil.iter_modules(__path__)
    for operator in importlib.import_module(f"{__name__}.{module.name}").OPERATORS
}
STRATEGY_NAMES = {"native", *(each.name for row in TABLE.values() for each in row.strategies)}
