"""What `autolayout profile` watches beside operators: chains that could fuse, and NumPy."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import autolayout.numpy
from autolayout.engine.spec.containers import tensors_in
from autolayout.functions.effects.fusable import fusable_seconds
from autolayout.operators.profile import Profile, layout_in_words, users_frame
from autolayout.torch_api.modes import without_function_mode
from autolayout.torch_api.tensors import storage_id

_FOR_NUMPY = "import autolayout; autolayout.patch(numpy=True)"
_FOR_CHAINS = "@autolayout.dispatch"

_SYNONYMS = {"truediv": "div", "rdiv": "div", "rtruediv": "div", "rsub": "sub", "rpow": "pow"}
_SYNONYMS |= {"setitem": "copy", "norm": "linalg_vector_norm", "linalg_norm": "linalg_vector_norm"}
_LONG_FROM = 1 << 12  # Elements.
_MOST_SAVED = 0.9
_REMEMBERED = 64  # Results of a function's operators.


class Chains(TorchFunctionMode):
    """Adds a row for each function whose elementwise operators read each other's results.

    Fusing saves writing such a result and reading it again. That share of the bytes is taken for
    the share of the time.
    """

    def __init__(self, profile: Profile) -> None:
        super().__init__()
        self._profile = profile
        self._made: dict[Any, dict[int, None]] = defaultdict(dict)  # By the code of a function.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        start = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        seconds, name = time.perf_counter() - start, getattr(func, "__name__", "").strip("_")
        made = args[0] if name == "setitem" else result
        if type(made) is Tensor and not made.requires_grad and made.layout is torch.strided:
            self._note(_SYNONYMS.get(name, name), tensors_in(args), made, seconds)
        return result

    def _note(self, name: str, inputs: list[Tensor], made: Tensor, seconds: float) -> None:
        tensors = [*inputs, made]
        if not inputs or any(x.is_nested or x.layout is not torch.strided for x in tensors):
            return
        largest = max(tensors, key=Tensor.numel)
        if largest.numel() < _LONG_FROM or (frame := users_frame()) is None:
            return
        known, code = self._made[frame.f_code], frame.f_code
        spared = 2 * sum(x.nbytes for x in inputs if storage_id(x) in known)
        is_product = name in ("matmul", "mv") and spared and made.numel() < largest.numel() // 8
        if not (is_product or fusable_seconds(name, inputs, made)):
            if all(storage_id(x) != storage_id(made) for x in inputs):  # Its address is used again.
                known.pop(storage_id(made), None)
            return
        known[storage_id(made)] = None
        if len(known) > _REMEMBERED:
            del known[next(iter(known))]
        saved = seconds * min(spared / sum(x.nbytes for x in tensors), _MOST_SAVED)
        place = code.co_filename, code.co_firstlineno, f"elementwise in {code.co_name}"
        layout = f"{'x'.join(map(str, largest.shape))} {layout_in_words(largest)}"
        self._profile.add(place, seconds, saved, lambda: (layout, "graph"), _FOR_CHAINS)


@contextlib.contextmanager
def watching_numpy(profile: Profile) -> Iterator[None]:
    plain = {name: getattr(np, name) for name in autolayout.numpy.__all__}
    try:
        for name, function in plain.items():
            setattr(
                np, name, _timed_beside(profile, name, function, getattr(autolayout.numpy, name))
            )
        yield
    finally:
        vars(np).update(plain)


def _timed_beside(
    profile: Profile, name: str, plain: Callable[..., Any], tuned: Callable[..., Any]
) -> Callable[..., Any]:
    """A function of NumPy's that makes its own call. Ours is timed once for each signature."""
    times: dict[Hashable, float] = {}

    @functools.wraps(plain)
    def call(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = plain(*args, **kwargs)
        seconds, arrays = time.perf_counter() - start, [x for x in args if type(x) is np.ndarray]
        if sum(x.size for x in arrays) < _LONG_FROM or (frame := users_frame()) is None:
            return result
        kwargs.pop("out", None)
        key = repr(
            [(x.shape, x.strides, x.dtype) if isinstance(x, np.ndarray) else x for x in args]
        )
        if (key := key + repr(kwargs)) not in times:
            with without_function_mode():
                tuned(*args, **kwargs)
                start = time.perf_counter()
                tuned(*args, **kwargs)
                times[key] = time.perf_counter() - start
        place = frame.f_code.co_filename, frame.f_lineno, f"numpy.{name}"
        layout = ", ".join("x".join(map(str, x.shape)) for x in arrays)
        saved = max(seconds - times[key], 0.0)
        profile.add(
            place, seconds, saved, lambda: (layout, "einsum" if saved else "native"), _FOR_NUMPY
        )
        return result

    return call
