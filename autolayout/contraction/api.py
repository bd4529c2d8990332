"""`einsum`."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from autolayout.contraction import ranks
from autolayout.contraction.arguments import Options, read_call, read_options, read_out
from autolayout.contraction.describe import CPU
from autolayout.contraction.out import can_write_directly, plain_call
from autolayout.contraction.prepare import (
    bound,
    contract,
    prepare,
    tensor_signatures,
    transposes,
    with_out,
)
from autolayout.contraction.runtime.memmaps import is_mapped
from autolayout.errors import one_of
from autolayout.settings import LAYOUTS, current
from autolayout.spec.context import context_fields, context_signature
from autolayout.torch_private import any_autocast_enabled, interception, profiler_enabled, script_as

_grad_enabled = torch.is_grad_enabled


def einsum(
    equation: Any,
    *operands: Any,
    out: Any = None,
    device: torch.device | str | int | None = None,
    memory_limit: int | float | str | None = None,
    layout: str = "same",
    strategies: Iterable[str] | None = None,
    group: Any = None,
) -> Tensor:
    """`torch.einsum`, made in the way that is fastest for these operands on this machine.

    Args:
        equation: As for `torch.einsum`; the sublist form works too.
        operands: Tensors, NumPy arrays or memmaps, or one list of them.
        out: A tensor, array or memmap to write to, of the result's shape and dtype.
        device: Where to compute. The result comes back where the operands are.
        memory_limit: What the call may allocate on that device, apart from the result:
            bytes, `"2GiB"`, `"80%"` of the free memory, or `"none"`. By default `"90%"`.
        layout: The result's stride order: `"same"` as torch's, `"contiguous"`, or `"any"`.
        strategies: Which of `"native"`, `"lowered"`, `"compiled"` and `"chunked"` may win.
        group: A `torch.distributed` process group whose ranks share the work.

    >>> import autolayout, torch
    >>> autolayout.einsum("ij,jk->ik", torch.ones(2, 3), torch.ones(3, 1))
    tensor([[3.],
            [3.]])
    """
    if is_compiling():
        return plain_call(*read_call(equation, operands), one_of("layout", layout, LAYOUTS), out)
    usual = out is device is strategies is group is None and type(equation) is str
    if usual and len(operands) == 1 and type(only := operands[0]) is Tensor:
        dims = transposes.get((equation, only.dim()))
        if dims and layout == "same" and memory_limit is None and not any_autocast_enabled():
            return only.permute(dims)
    if (
        usual
        and not (interception() or profiler_enabled())
        and (signatures := tensor_signatures(operands)) is not None
    ):
        settings = current()
        key = (
            equation,
            settings,
            context_signature(),
            _grad_enabled(),
            layout,
            memory_limit,
            *signatures,
        )
        try:
            run = bound.get(key)
        except TypeError:  # Reading the options says which one is wrong.
            run = None
        if run is None:
            prepared = prepare(
                equation, operands, read_options(None, memory_limit, layout, None, None), settings
            )
            run = prepared.kept_under(key)
        return run(operands)
    return contract(
        *read_all(equation, operands, out, device, memory_limit, layout, strategies, group)
    )


script_as(einsum, "aten::einsum")


def read_all(
    equation: Any,
    operands: tuple[Any, ...],
    out: Any = None,
    device: Any = None,
    memory_limit: Any = None,
    layout: str = "same",
    strategies: Iterable[str] | None = None,
    group: Any = None,
) -> tuple[Any, Sequence[Any], Options, Tensor | None]:
    """The arguments of `contract`. With a group, only once all its ranks have the same."""
    read: list[tuple[Any, Sequence[Any], Options, Tensor | None]] = []

    def read_here() -> None:
        options = read_options(device, memory_limit, layout, strategies, group)
        read.append((*read_call(equation, operands), options, read_out(out)))

    def describe() -> dict[str, str]:
        read_here()
        return _description(*read[0])

    if group is None:
        read_here()
    else:
        ranks.agree(group, describe)
    return read[0]


def _description(
    equation: Any, operands: Sequence[Any], options: Options, out: Tensor | None
) -> dict[str, str]:
    """What must be the same on all ranks. Their devices and their limits may differ."""
    description = {
        "equation": repr(equation),
        "layout": options.layout,
        "strategies": str(options.strategies),
        "kind of device": str(options.device and options.device.type),
        "context": str(
            (interception(), context_fields(options.device or CPU), current().mode == "off")
        ),
        "use of out": str(out is not None and can_write_directly(out, operands)),
    }
    for index, x in enumerate(with_out(operands, out)):
        grad = " with gradients" * (x.requires_grad and torch.is_grad_enabled())
        description["out" if index == len(operands) else f"operand {index}"] = (
            f"{'mapped ' * is_mapped(x)}{'conjugate ' * x.is_conj()}{x.dtype} {tuple(x.shape)} "
            f"with strides {x.stride()} on {x.device.type}{grad}"
        )
    return description
