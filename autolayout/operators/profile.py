"""Where layout costs time in a program: its long operators, by line."""

import functools
import os
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from autolayout.engine.plan import NATIVE, Decision
from autolayout.hardware.devices import backend_for
from autolayout.operators.entry import Binding, Call
from autolayout.operators.site import tensors_of
from autolayout.program.windows import channels_last
from autolayout.support.strides import follows, is_dense_in, is_inflated, memory_order
from autolayout.torch_api.modes import running_node

FOR_OPERATORS = "import autolayout; autolayout.patch(operators=True)"

_TOOLS = ("autolayout", "torch", "contextlib", "runpy")
_WORDED_FROM = 1 << 10  # Elements. The layout of a smaller argument hardly matters.


@dataclass
class Row:
    """The calls of one operator from one line. Layout and candidate are the dearest call's."""

    file: str
    line: int
    operator: str
    calls: int = 0
    seconds: float = 0.0
    layout: str = ""
    copied_bytes: int = 0  # What torch copies or buffers out of sight, in all these calls.
    candidate: str = "native"
    saved_seconds: float = 0.0
    add: str = FOR_OPERATORS  # The line of code that would save them.


class Profile:
    """An observer that makes the plain call, so the program computes what it always does."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, int, str], Row] = {}
        self._ranks: dict[tuple[str, int, str], tuple[float, float]] = {}

    def rows(self) -> list[Row]:
        return sorted(self._rows.values(), key=lambda row: (-row.saved_seconds, -row.seconds))

    def __call__(self, call: Call, tensors: list[Tensor], binding: Binding) -> Any:
        results: list[Any] = []
        seconds = backend_for(tensors[0].device).seconds(lambda: results.append(call.plain()))
        node = running_node()
        line = (frame.f_code.co_filename, frame.f_lineno) if (frame := users_frame()) else ("?", 0)
        decision = binding.found.decision if binding.found else Decision(NATIVE, "it has no plan")
        plain, won = decision.plain_trial(), decision.winning_trial()
        saved = 0.0
        if plain and won and plain.seconds and won.seconds:
            # A first call also pays for set-up, which no candidate saves.
            saved = min(seconds, 2 * plain.seconds) * max(1 - won.seconds / plain.seconds, 0.0)
        place = *line, call.operator.name + (f" in {node}" if node else "")
        best = won.name if won else "native"
        row = self.add(place, seconds, saved, lambda: (_layouts(call), best), FOR_OPERATORS)
        is_copy = call.operator.name == "clone" and binding.found is not None
        row.copied_bytes += results[0].nbytes if is_copy else (plain and plain.copied_bytes) or 0
        return results[0]

    def add(
        self,
        place: tuple[str, int, str],
        seconds: float,
        saved: float,
        describe: Callable[[], tuple[str, str]],
        remedy: str,
    ) -> Row:
        """Count a call. `describe` gives its layout and its best candidate."""
        row = self._rows.setdefault(place, Row(*place, add=remedy))
        row.calls += 1
        row.seconds += seconds
        row.saved_seconds += saved
        if (saved, seconds) > self._ranks.get(place, (-1.0, 0.0)):
            self._ranks[place] = saved, seconds
            row.layout, row.candidate = describe()
        return row


def _layouts(call: Call) -> str:
    tensors = list(tensors_of(call.operator.values_of(call.args, call.kwargs)).values())
    large = [x for x in tensors if x.numel() >= _WORDED_FROM] or tensors[:1]
    return ", ".join(f"{'x'.join(map(str, x.shape))} {layout_in_words(x)}" for x in large)


def layout_in_words(tensor: Tensor) -> str:
    """How a tensor lies, for people.

    >>> import torch
    >>> layout_in_words(torch.ones(4, 6)[:, :3].T)
    'transposed with gaps'
    """
    rank, order = tensor.dim(), memory_order(tensor)
    if is_inflated(tensor):
        return "expanded"
    names = {tuple(range(rank)): "contiguous"}
    if rank > 1:
        names[(*range(rank - 2), rank - 1, rank - 2)] = "transposed"
    if rank > 3:
        names[channels_last(rank)] = "channels last"
    name = next((name for x, name in names.items() if follows(tensor, x)), None)
    name = name or f"permuted ({','.join(map(str, order))})"
    if is_dense_in(tensor, order):
        return name
    return "sliced" if name == "contiguous" else f"{name} with gaps"


def users_frame() -> FrameType | None:
    """The innermost frame of the user's own code or, if there is none, of a library's."""
    frame, library = sys._getframe(1), None
    while frame.f_back is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _TOOLS:
            if not _is_installed(frame.f_code.co_filename):
                return frame
            library = library or frame
        frame = frame.f_back
    return library


@functools.cache
def _is_installed(file: str) -> bool:
    is_library = "site-packages" in file or "dist-packages" in file or file.startswith("<")
    return is_library or file.startswith(sysconfig.get_path("stdlib") + os.sep)
