"""One case under each forced strategy, against the plain call."""

import copy
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import autolayout
from tests.operators.forcing import each_candidate
from tests.sweep.layouts import COPYING, LAYOUTS, Call, other_layouts, relaid, strided_tensors
from tests.sweep.observing import NUMERIC, Observation, agree, differing, observe


@dataclass
class Tally:
    """What became of the calls of one operator or module."""

    name: str
    calls: int = 0
    winners: dict[str, int] = field(default_factory=Counter)
    torchs_own: int = 0  # Differences that the plain call shows too, between layouts or runs.
    differences: list[str] = field(default_factory=list)


def check(function: Callable, call: Call, tally: Tally) -> None:
    """Compare the call that tunes, and a later one, with two plain calls."""
    for layout, lay_out in LAYOUTS.items():
        laid = relaid(call, lay_out)
        expected = _twice(_own(function), laid)
        for strategy in _strategies(laid, layout):
            with tempfile.TemporaryDirectory() as store, autolayout.configure(cache_dir=store):
                fast = autolayout.dispatch(_own(function), strategies=[strategy])
                observed = _twice(fast, laid)
                if observed[1]["error"] is None and expected[1]["error"] is None:
                    again = relaid(laid, LAYOUTS["as given"])
                    tally.winners[autolayout.explain(fast, *again.args, **again.kwargs).winner] += 1
            for turn, (ours, theirs) in enumerate(zip(observed, expected, strict=True)):
                _compare(function, laid, turn, (ours, theirs), f"{strategy}, {layout}", tally)


def check_operators(function: Callable, call: Call, tally: Tally) -> None:
    """Force each candidate of the operators that a case calls, also on inputs with a NaN."""
    for layout, lay_out in LAYOUTS.items():
        for laid in (relaid(call, lay_out), _with_nan(relaid(call, lay_out))):
            expected = observe(_own(function), laid)
            for ours, forcing in each_candidate(lambda x=laid: observe(_own(function), x)):
                tally.winners.update(name.split(": ")[1].split("(")[0] for name in forcing.ran)
                how = f"{' and '.join(sorted(forcing.ran))}, {layout}"
                if forcing.most:
                    _compare(function, laid, 0, (ours, expected), how, tally)
            if not forcing.most:
                break


def _with_nan(call: Call) -> Call:
    for tensor in strided_tensors(call)[:1]:
        if tensor.is_floating_point() and tensor.numel():
            tensor.data[tuple(size // 2 for size in tensor.shape)] = float("nan")
    return call


def _compare(
    function: Callable, call: Call, turn: int, pair: tuple, how: str, tally: Tally
) -> None:
    ours, theirs = pair
    tally.calls += 1
    for aspect in differing(ours, theirs):
        if _is_torchs_own(function, call, turn, aspect, ours, theirs):
            tally.torchs_own += 1
        else:
            shapes = [tuple(tensor.shape) for tensor in strided_tensors(call)]
            tally.differences.append(
                f"{aspect} of call {turn + 1} on {shapes} under {how}: "
                f"{ours[aspect]!s:.100}, not {theirs[aspect]!s:.100}"
            )


def _own(function: Callable) -> Callable:
    return copy.deepcopy(function) if isinstance(function, nn.Module) else function


def _twice(function: Callable, call: Call) -> list[Observation]:
    return [observe(function, call), observe(function, call)]


def _strategies(call: Call, layout: str) -> list[str]:
    """Those that have something to do. Compiling is slow, so it gets one layout."""
    tensors = {str(index): tensor for index, tensor in enumerate(strided_tensors(call))}
    copying = [name for name, propose in COPYING.items() if any(propose(tensors))]
    return [*copying, "compiled"] if layout == "column-major" else copying


def _is_torchs_own(
    function: Callable, call: Call, turn: int, aspect: str, ours: Observation, theirs: Observation
) -> bool:
    """Whether plain torch gives what we gave in another layout, or leaves it uninitialised.

    Only numbers are excused, and the error of a function that cannot take its strides.
    """
    if aspect not in NUMERIC and (aspect != "error" or ours["error"]):
        return False
    others = (_twice(_own(function), other)[turn] for other in other_layouts(call))
    if aspect == "error":
        return any(not other["error"] and agree("values", ours, other) for other in others)
    return any(agree(aspect, ours, other) for other in others) or _is_uninitialised(
        function, call, turn, aspect, theirs
    )


def _is_uninitialised(
    function: Callable, call: Call, turn: int, aspect: str, usual: Observation
) -> bool:
    """Whether the plain call changes when torch fills new memory with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        filled = _twice(_own(function), call)[turn]
    finally:
        torch.use_deterministic_algorithms(False)
    with _OnesForEmpty():  # Memory that is used again may hold NaNs by chance.
        other = _twice(_own(function), call)[turn]
    return not filled["error"] and not all(agree(aspect, x, filled) for x in (usual, other))


class _OnesForEmpty(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        made = operator(*args, **(kwargs or {}))
        return made.fill_(1) if "empty" in operator.name() else made
