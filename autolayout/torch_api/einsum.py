"""The paths of torch's own einsum."""

from collections.abc import Sequence

import torch
from torch import Tensor

from autolayout.torch_api.lookup import find

# The plain call needs these too, for labels that torch does not take.
_einsum = find("torch._VF.einsum", torch.ops.aten.einsum)
_einsum_flags = find("torch.backends.opt_einsum.m.__dict__", {"enabled": False, "strategy": None})
_einsum_overrides = vars(torch.backends.opt_einsum)


def einsum_along(equation: str, operands: Sequence[Tensor], path: list[int] | None) -> Tensor:
    """`torch.einsum` along a given flat path, without its own search."""
    return _einsum(equation, operands, path=path)


def einsum_path_search() -> str | None:
    """How `torch.einsum` searches for paths now, or None if it does not.

    The attributes of `torch.backends.opt_einsum` say the same, but take microseconds to read.
    """
    if _einsum_overrides.get("enabled", _einsum_flags["enabled"]):
        return _einsum_overrides.get("strategy", _einsum_flags["strategy"])
    return None
