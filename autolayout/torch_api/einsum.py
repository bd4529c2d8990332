"""The paths of torch's own einsum."""

from collections.abc import Sequence

import torch
from torch import Tensor


def einsum_along(equation: str, operands: Sequence[Tensor], path: list[int] | None) -> Tensor:
    """`torch.einsum` along a given flat path, without its own search."""
    return torch._VF.einsum(equation, operands, path=path)  # type: ignore[attr-defined]


_einsum_overrides = vars(torch.backends.opt_einsum)

_einsum_flags = vars(_einsum_overrides["m"])


def einsum_path_search() -> str | None:
    """How `torch.einsum` searches for paths now, or None if it does not.

    The attributes of `torch.backends.opt_einsum` say the same, but take microseconds to read.
    """
    if _einsum_overrides.get("enabled", _einsum_flags["enabled"]):
        return _einsum_overrides.get("strategy", _einsum_flags["strategy"])
    return None
