"""All that a caller can see of a call, aspect by aspect, and whether two calls agree."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tests.sweep.layouts import Call, as_given, is_strided, relaid, strided_tensors

Observation = dict[str, Any]

# The aspects that hold numbers, which agree to rounding. The others must be equal.
NUMERIC = ("values", "arguments", "gradients", "buffers")

_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 2e-4, torch.float64: 1e-8}


def observe(function: Callable, call: Call) -> Observation:
    """Make a call on tensors of its own."""
    call = relaid(call, as_given)
    arguments = strided_tensors(call)
    torch.manual_seed(7)
    try:
        result = function(*call.args, **call.kwargs)
    except Exception as error:
        return {"error": type(error).__name__}
    outputs = [leaf for leaf in tree_leaves(result) if is_strided(leaf)]
    module = function if isinstance(function, nn.Module) else nn.Module()
    inputs = [t for t in (*arguments, *module.parameters()) if t.requires_grad]
    seen = {
        "error": None,
        "type": type(result).__name__,
        "generator": hash(torch.get_rng_state().numpy().tobytes()),
        "form": [(t.dtype, t.shape, t.requires_grad, t.is_conj(), t.is_neg()) for t in outputs],
        "leaves": [tensor.is_leaf for tensor in outputs],
        "strides": [(_stride_order(t), t.is_contiguous()) for t in outputs],
        "aliasing": [[_relation(t, other) for other in (*arguments, *outputs)] for t in outputs],
        "values": tree_leaves(result),
        "arguments": arguments,
        "buffers": [buffer.clone() for buffer in module.buffers()],
        "gradients": _gradients(outputs, inputs),
    }
    seen["backward after a write"] = _after_writes(outputs, arguments, inputs)
    return seen


def _stride_order(tensor: Tensor) -> list[int]:
    dims = [dim for dim, size in enumerate(tensor.shape) if size > 1 and tensor.numel()]
    return sorted(dims, key=lambda dim: -tensor.stride(dim))


def _relation(one: Tensor, other: Tensor) -> tuple[bool, bool]:
    return one is other, one.untyped_storage()._cdata == other.untyped_storage()._cdata


def _gradients(outputs: list[Tensor], inputs: list[Tensor]) -> list[Any]:
    outputs = [tensor for tensor in outputs if tensor.requires_grad]
    if not (outputs and inputs):
        return []
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(t.shape, generator=generator).to(t.dtype) for t in outputs]
    try:
        return list(
            torch.autograd.grad(outputs, inputs, seeds, retain_graph=True, allow_unused=True)
        )
    except RuntimeError as error:
        return ["modified" if "inplace" in str(error) else type(error).__name__]


def _after_writes(outputs: list[Tensor], arguments: list[Tensor], inputs: list[Tensor]) -> list:
    """For each tensor, whether backward notices a write to it alone."""
    noticed = []
    for tensor in (*arguments, *outputs) if any(t.grad_fn for t in outputs) else ():
        with torch.autograd._unsafe_preserve_version_counter(tensor):
            torch.autograd.graph.increment_version(tensor)
            noticed.append(any(entry == "modified" for entry in _errors(outputs, inputs)))
    return noticed


def _errors(outputs: list[Tensor], inputs: list[Tensor]) -> list[str]:
    return [entry for entry in _gradients(outputs, inputs) if isinstance(entry, str)]


def differing(ours: Observation, theirs: Observation) -> list[str]:
    """The aspects in which two observations differ."""
    if ours["error"] or theirs["error"]:
        return [] if ours["error"] == theirs["error"] else ["error"]
    return [aspect for aspect in theirs if not agree(aspect, ours, theirs)]


def agree(aspect: str, ours: Observation, theirs: Observation) -> bool:
    if aspect not in ours or aspect not in theirs:
        return False
    if aspect not in NUMERIC:
        return ours[aspect] == theirs[aspect]
    return len(ours[aspect]) == len(theirs[aspect]) and all(
        map(_close, ours[aspect], theirs[aspect])
    )


def _close(got: Any, want: Any) -> bool:
    if type(got) is type(want) and isinstance(want, float | complex):
        got, want = torch.tensor(got), torch.tensor(want)
    if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
        return type(got) is type(want) and got == want
    got, want = got.detach().to_dense(), want.detach().to_dense()
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if not (want.numel() and (want.is_floating_point() or want.is_complex())):
        return torch.equal(got, want)
    tolerance = _TOLERANCES[want.dtype.to_real()]
    got, want = got.to(torch.complex128), want.to(torch.complex128)
    scale = max(want.abs().nan_to_num(0, 0, 0).max().item(), 1.0)
    return torch.allclose(got, want, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
