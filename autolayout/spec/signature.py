"""The signature of a call's arguments, by a walk that is written once per call structure.

For flat arguments the walk is one expression without loops or tests of type, which makes it
about twice as fast as the general one.
"""

import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from autolayout.spec.arguments import HAS_NAMES, sign, sign_integer

Walk = Callable[..., Any]

_MAX_WALKS = 1024
_MAX_TENSORS = 6  # Each pair is compared, to notice a tensor that is given twice.
_TENSOR = (
    "{0}.shape, {0}.stride(), {0}.dtype, {0}.is_cpu or {0}.device, {0}.requires_grad, {0}.layout, "
    "(*{0}.__dict__,)" + (", {0}.names" if HAS_NAMES else "")
)
_READS = {
    Tensor: _TENSOR,
    nn.Parameter: _TENSOR,
    int: "sign_integer({0}, None)",
    bool: "{0}",
    str: "{0}",
    float: "None",
    type(None): "None",
}

walks: dict[tuple[type, ...], Walk] = {}
_numbers = itertools.count()


def write_walk(types: tuple[type, ...]) -> Walk:
    """Make the walk for arguments of these types, and enter it in `walks`.

    For a tensor without strides, a walk may raise `RuntimeError`.
    """
    names = [f"a{index}" for index in range(len(types))]
    tensors = [name for name, kind in zip(names, types, strict=True) if _READS.get(kind) is _TENSOR]
    walk: Walk = _general
    if len(tensors) <= _MAX_TENSORS and len(types) <= 32 and all(k in _READS for k in types):
        parts = [str(next(_numbers))]  # Stands for the types.
        parts += [_READS[kind].format(name) for name, kind in zip(names, types, strict=True)]
        parts += [f"{one} is {other}" for one, other in itertools.combinations(tensors, 2)]
        source = f"lambda {', '.join(names)}: ({', '.join(parts)},)"
        walk = eval(source, {"sign_integer": sign_integer})
    if len(walks) >= _MAX_WALKS:
        walks.clear()
    walks[types] = walk
    return walk


def _general(*values: Any) -> Any:
    return None, sign(values, {})
