"""The functions of torch that have a kernel here. Each recogniser has its function's signature.

It gets nodes for tensors, and returns an operation with its inputs. It returns None, or fails to
take the arguments, for a call that is left to torch.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autolayout.graph import nodes
from autolayout.graph.formulas import Place, Template
from autolayout.graph.nodes import Node
from autolayout.graph.reading.constants import combined
from autolayout.graph.sizes import Form
from autolayout.layers.chain import BINARY, MAX_INPUTS, UNARY, Step
from autolayout.layers.recurrence import GATES
from autolayout.program.call import named

Found = tuple[Any, list[Any]] | None

RECOGNISERS: dict[str, Callable[..., Found]] = {}


def recognises(*names: str) -> Callable[[Callable[..., Found]], Callable[..., Found]]:
    """The recogniser also gets the name, without the marks of writing in place, and the result."""

    def register(function: Callable[..., Found]) -> Callable[..., Found]:
        RECOGNISERS.update(dict.fromkeys(names, function))
        return function

    return register


def _per_axis(value: Any, count: int) -> tuple[int, ...]:
    items = tuple(value) if isinstance(value, Sequence) else (value,)
    if any(type(item) is not int for item in items):
        raise TypeError("a setting is left open")
    return items * count if len(items) == 1 else items


def _layer(
    out: Form, x: Node, weight: Node, bias: Node | None, settings: dict[str, Any] | None
) -> Found:
    is_known = weight.constant is not None and weight.form is not None and weight.form.is_fixed()
    is_vector = bias is None or (len(bias.shape) == 1 and bias.shape[0] != 1)
    is_vector |= bias is not None and bias.shape == weight.shape[:1]
    return (
        (nodes.Layer(settings, dtype=out.dtype), [x, weight, bias, None])
        if is_known and is_vector
        else None
    )


def _convolution(out: Form, x: Node, weight: Node, bias: Node | None, **given: Any) -> Found:
    count = len(weight.shape) - 2
    if given["padding"] in ("same", "valid"):
        pairs = zip(weight.shape[2:], _per_axis(given["dilation"], count), strict=True)
        totals = [(taps - 1) * step * (given["padding"] == "same") for taps, step in pairs]
        if any(total % 2 for total in totals):
            return None
        given["padding"] = [total // 2 for total in totals]
    for name in ("stride", "padding", "dilation", "output_padding"):
        given[name] = list(_per_axis(given[name], count))
    is_batched = len(x.shape) == count + 2 and type(given["groups"]) is int
    return _layer(out, x, weight, bias, given) if is_batched else None


@recognises("conv1d", "conv2d", "conv3d")
def _conv(
    name: str,
    out: Form,
    input: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Found:
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "transposed": False}
    return _convolution(out, input, weight, bias, **settings, output_padding=0, groups=groups)


@recognises("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _conv_transpose(
    name: str,
    out: Form,
    input: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Found:
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "transposed": True}
    return _convolution(
        out, input, weight, bias, **settings, output_padding=output_padding, groups=groups
    )


@recognises("linear")
def _linear(name: str, out: Form, input: Node, weight: Node, bias: Any = None) -> Found:
    return _layer(out, input, weight, bias, None) if len(weight.shape) == 2 else None


@recognises("matmul", "mm")
def _matmul(name: str, out: Form, input: Node, other: Node, bias: Any = None, /) -> Found:
    if len(other.shape) != 2 or other.constant is None or other.form is None:
        return None
    form = Form(other.form.shape[::-1], other.form.strides[::-1], other.form.dtype)
    view = nodes.View(Template("t", (Place(0),), {}))
    weight = Node(other.name, view, [other], form, combined(named(torch.t), [other]))
    return _layer(out, input, weight, bias, None)


@recognises("addmm")
def _addmm(name: str, out: Form, input: Node, mat1: Node, mat2: Node) -> Found:
    return _matmul(name, out, mat1, mat2, input) if input.shape == out.shape[1:] else None


@recognises("batch_norm")
def _batch_norm(
    name: str,
    out: Form,
    input: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Found:
    given = [running_mean, running_var, *filter(None, (weight, bias))]
    if training or type(eps) is not float or not all(x and x.constant for x in given):
        return None

    form = Form(running_mean.shape, (1,), torch.float32)
    scales = Node(
        "scale", nodes.Folded(), [], form, combined(named(_scale, eps), [running_var, weight])
    )
    shifts = Node(
        "shift", nodes.Folded(), [], form, combined(named(_shift), [running_mean, scales, bias])
    )
    return nodes.BatchNorm(), [input, scales, shifts]


def _scale(eps: float, variance: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    return torch.rsqrt(variance.float() + eps) * (1 if weight is None else weight)


def _shift(mean: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return -mean * scale if bias is None else bias - mean * scale


@recognises("layer_norm")
def _layer_norm(
    name: str,
    out: Form,
    input: Node,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Found:
    is_usual = type(eps) is float and isinstance(normalized_shape, Sequence)
    return (
        (nodes.Norm(len(normalized_shape), eps, True), [input, weight, bias]) if is_usual else None
    )


@recognises("rms_norm")
def _rms_norm(
    name: str, out: Form, input: Node, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Found:
    if eps is None and out.dtype == torch.float32:  # For 16 bits, it depends on torch's version.
        eps = torch.finfo(torch.float32).eps
    return (
        (nodes.Norm(len(normalized_shape), eps, False), [input, weight, None])
        if type(eps) is float
        else None
    )


@recognises("group_norm")
def _group_norm(
    name: str,
    out: Form,
    input: Node,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Found:
    is_usual = type(eps) is float and type(num_groups) is int and len(out.shape) > 2
    is_usual &= _are_float32(out, input, weight, bias)
    return (nodes.GroupNorm(num_groups, eps), [input, weight, bias]) if is_usual else None


@recognises("softmax", "log_softmax")
def _softmax(
    name: str, out: Form, input: Node, dim: Any = None, _stacklevel: Any = 3, dtype: Any = None
) -> Found:
    is_usual = type(dim) is int and out.shape and _are_float32(out, input)
    return (nodes.Softmax(dim % len(out.shape), name != "softmax"), [input]) if is_usual else None


@recognises("embedding")
def _embedding(
    name: str,
    out: Form,
    input: Node,
    weight: Node,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Found:
    """`torch.embedding` takes the table first, and is left to torch."""
    is_usual = input.dtype == torch.int64 and max_norm is None and out.dtype == weight.dtype
    return (nodes.Lookup(), [weight, input]) if is_usual else None


@recognises("roll")
def _roll(name: str, out: Form, input: Node, shifts: Any, dims: Any = ()) -> Found:
    steps, axes = (x if isinstance(x, Sequence) else [x] for x in (shifts, dims))
    if len(steps) != len(axes) or not out.shape or not _are_float32(out, input):
        return None
    pairs = dict(zip([dim % len(out.shape) for dim in axes], steps, strict=True))
    return (nodes.Roll(tuple(pairs.items())), [input]) if len(pairs) == len(axes) <= 3 else None


def _are_float32(*given: Any) -> bool:
    """In 16 bits, `precision` has the rules for torch's own operator."""
    return all(x is None or x.dtype == torch.float32 for x in given)


@recognises("scaled_dot_product_attention")
def _attention(
    name: str,
    out: Form,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Found:
    is_usual = dropout_p == 0 and type(is_causal) is bool and not (is_causal and attn_mask)
    return (nodes.Attention(scale, is_causal), [query, key, value, attn_mask]) if is_usual else None


def _pool(name: str, x: Node, *settings: Any, **flags: bool) -> Found:
    count = int(name[-2])
    taps, stride, padding, dilation = settings
    sizes = [_per_axis(value, count) for value in (taps, stride or taps, padding, dilation)]
    return (nodes.Pool(*sizes, **flags), [x]) if len(x.shape) == count + 2 else None  # type: ignore[arg-type]


@recognises("max_pool1d", "max_pool2d", "max_pool3d")
def _max_pool(
    name: str,
    out: Form,
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Found:
    return _pool(name, input, kernel_size, stride, padding, dilation, largest=True)


@recognises("avg_pool1d", "avg_pool2d", "avg_pool3d")
def _avg_pool(
    name: str,
    out: Form,
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Found:
    is_padded = any(_per_axis(padding, 1)) and count_include_pad
    if divisor_override is not None or (ceil_mode and is_padded):
        return None
    return _pool(name, input, kernel_size, stride, padding, 1, counts_padding=is_padded)


@recognises("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
def _adaptive_avg_pool(name: str, out: Form, input: Node, output_size: Any) -> Found:
    is_global = set(out.shape[2:]) == {1} and len(out.shape) == int(name[-2]) + 2
    return (nodes.Pool(), [input]) if is_global else None


@recognises("mean")
def _mean(name: str, out: Form, input: Node, dim: Any = None, keepdim: bool = False) -> Found:
    rank = len(input.shape)
    if rank not in (4, 5) or not isinstance(dim, Sequence):
        return None
    is_global = sorted(d % rank for d in _per_axis(dim, 1)) == list(range(2, rank))
    return (nodes.Pool(), [input]) if is_global else None


@recognises("interpolate")
def _interpolate(
    name: str,
    out: Form,
    input: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Found:
    factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * 2
    given = (None, None) if recompute_scale_factor else tuple(factors)
    is_fixed = all(type(factor) in (int, float, type(None)) for factor in given)
    is_usual = mode == "bilinear" and not antialias and is_fixed
    return (nodes.Bilinear(given, bool(align_corners)), [input]) if is_usual else None


@recognises("cat", "concat", "concatenate")
def _cat(name: str, out: Form, tensors: Sequence[Node], dim: int = 0) -> Found:
    tensors = [x for x in tensors if 0 not in x.shape or x.dtype != out.dtype]
    is_usual = type(dim) is int and tensors and all(len(x.shape) == len(out.shape) for x in tensors)
    return (nodes.Join(dim % len(out.shape)), list(tensors)) if is_usual else None


@recognises("pad")
def _pad(
    name: str, out: Form, input: Node, pad: Any, mode: str = "constant", value: Any = None
) -> Found:
    given = tuple(zip(pad[::2], pad[1::2], strict=True))[::-1]
    margins = ((0, 0),) * (len(out.shape) - len(given)) + given
    return (nodes.Pad(margins), [input]) if mode == "constant" and value in (None, 0) else None


def recurrent(
    kind: str, x: Node, states: Sequence[Node], weights: Sequence[Node], *settings: Any
) -> Found:
    """For `layers.recurrence.recurrent`. Torch is left to refuse sizes that do not match."""
    has_biases, layers, _, _, is_bidirectional, is_batch_first = settings
    directions, units = 1 + is_bidirectional, states[0].shape[-1]
    if len(x.shape) != 3 or type(units) is not int:
        return None
    rows, wanted = GATES[kind] * units, []
    for depth in [x.shape[2], *[directions * units] * (layers - 1)]:
        wanted += [(rows, depth), (rows, units), *[(rows,)] * 2 * has_biases] * directions
    wanted += [(layers * directions, x.shape[not is_batch_first], units)] * len(states)
    given = [*weights, *states]
    if [y.shape for y in given] != wanted or any(y.dtype != torch.float32 for y in (x, *given)):
        return None
    pairs = zip(weights[::2], weights[1::2], strict=True)
    listed = weights if has_biases else [y for pair in pairs for y in (*pair, None, None)]
    return nodes.Recurrent(kind, len(states), directions, is_batch_first), [x, *states, *listed]


def _chain(*steps: tuple[Any, ...]) -> Found:
    """Each step is a name, its operands and its numbers. An operand is a node, a number, or
    `...` for the result of the step before."""
    inputs: list[Node] = []
    made: list[Step] = []
    last = 0
    for name, operands, *numbers in steps:
        registers = []
        for operand in operands:
            if type(operand) is Node:
                inputs += [operand] * (operand not in inputs)
                registers.append(inputs.index(operand))
            elif operand is ...:
                registers.append(last)
            elif type(operand) in (int, float) and abs(operand) < 1e38:
                registers.append(MAX_INPUTS + len(made))
                made.append(Step("number", low=float(operand)))
            else:
                return None
        if any(type(number) not in (int, float) or number != number for number in numbers):
            return None
        last = MAX_INPUTS + len(made)
        made.append(Step(name, registers[0], registers[-1], *map(float, numbers)))
    return nodes.Chain(tuple(made)), inputs


@recognises(*BINARY, "truediv")
def _binary(name: str, out: Form, input: Any, other: Any) -> Found:
    return _chain((name.removeprefix("true"), (input, other)))


@recognises(*UNARY, "sigmoid", "silu", "hardswish")
def _unary(name: str, out: Form, input: Node, inplace: bool = False) -> Found:
    return _chain((name, (input,)))


@recognises("neg")
def _neg(name: str, out: Form, input: Node) -> Found:
    return _chain(("mul", (input, -1)))


@recognises("pow", "square")
def _power(name: str, out: Form, input: Node, exponent: Any = 2) -> Found:
    steps = ("mul", (input, input)), ("mul", (..., input))
    return (
        _chain(*steps[: int(exponent) - 1]) if exponent in (2, 3) and type(input) is Node else None
    )


@recognises("relu", "relu6")
def _relu(name: str, out: Form, input: Node, inplace: bool = False) -> Found:
    return _chain(("clamp", (input,), 0, 6 if name == "relu6" else math.inf))


@recognises("hardtanh")
def _hardtanh(
    name: str,
    out: Form,
    input: Node,
    min_val: Any = -1.0,
    max_val: Any = 1.0,
    inplace: bool = False,
) -> Found:
    return _chain(("clamp", (input,), min_val, max_val))


@recognises("clamp", "clip")
def _clamp(name: str, out: Form, input: Node, min: Any = None, max: Any = None) -> Found:
    return _chain(
        ("clamp", (input,), -math.inf if min is None else min, math.inf if max is None else max)
    )


@recognises("hardsigmoid")
def _hardsigmoid(name: str, out: Form, input: Node, inplace: bool = False) -> Found:
    return _chain(("add", (input, 3)), ("clamp", (...,), 0, 6), ("div", (..., 6)))


@recognises("leaky_relu")
def _leaky_relu(
    name: str, out: Form, input: Node, negative_slope: Any = 0.01, inplace: bool = False
) -> Found:
    return _chain(("leaky_relu", (input,), negative_slope))


@recognises("gelu")
def _gelu(name: str, out: Form, input: Node, approximate: str = "none") -> Found:
    return _chain(("gelu_tanh" if approximate == "tanh" else "gelu", (input,)))
