"""A run in float32 of code that computes in 16 bits, by which two of its results are judged.

In a deep network, the plain call's own rounding can be several percent. A candidate that rounds
less then differs from it by as much, and is right if it is at least as close to float32.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from autolayout.engine.tuning.check import Distance
from autolayout.support.dtypes import HALF_DTYPES, widened
from autolayout.torch_api.modes import watching_operators
from autolayout.torch_api.schemas import parameters_of, written_arguments

# For two results that round equally often, and so are only about equally close.
_NORM_SLACK, _PEAK_SLACK = 1.25, 2.0


@contextlib.contextmanager
def in_float32() -> Iterator[None]:
    """Within the block, each operator reads 16 bits as float32, and makes float32 in their place.

    What it writes to stays as it is. A weight is widened only for as long as it is read.

    >>> with in_float32():
    ...     print((torch.tensor([256.0]).bfloat16() + 1).item())
    257.0
    """
    caches = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        with watching_operators(_widened):
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)
        torch.clear_autocast_cache()  # Code that turns it on again has left float32 in it.


def _widened(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if operator.is_view:
        return operator(*args, **kwargs)
    declared = {
        key for at, x in enumerate(parameters_of(operator)) if x.is_written for key in (at, x.name)
    }
    given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
    read = {key: x if key in declared else map_aggregate(x, _wide) for key, x in given.items()}
    result = operator(*(read[at] for at in range(len(args))), **{key: read[key] for key in kwargs})
    # A norm wants its running statistics in the dtype of its input, and may write to them.
    for key in (given.keys() - declared).intersection(
        itertools.chain(*written_arguments(operator))
    ):
        if isinstance(x := given[key], Tensor) and not torch.equal(x, read[key].to(x.dtype)):
            x.copy_(read[key])
    return result


def _wide(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in HALF_DTYPES:
        return value.float()
    return widened(value) if type(value) is torch.dtype else value


def is_as_close(actual: Tensor, plain: Tensor, exact: Tensor) -> bool:
    """It is not, if the plain call is nowhere near: then the 16 bits are part of what it means."""
    if exact.shape != plain.shape or not exact.is_floating_point():
        return False
    ours, theirs = Distance.of(actual, exact), Distance.of(plain, exact)
    is_near = ours.norm <= _NORM_SLACK * theirs.norm and ours.peak <= _PEAK_SLACK * theirs.peak
    return is_near and theirs.norm < 1
