"""Inductor's private APIs, each behind a plain name. Inductor is imported at the first call."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

Decompositions = Mapping[Any, Callable[..., Any]]


class _Table(dict[Any, Callable[..., Any]]):
    """Inductor pickles its decompositions for a cache's key, and an operator cannot be pickled."""

    def __reduce__(self) -> Any:
        return list, (sorted(map(str, self)),)


def compile_graph(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    settings: Mapping[str, Any],
    decompositions: Decompositions,
) -> Callable[..., Any]:
    """Compile a graph of Dynamo's with settings that hold for its forward and backward alone."""
    from torch._functorch import config as autograd_config
    from torch._inductor import compile_fx

    # The search for common subexpressions takes 0.0 and -0.0 for the same number.
    with autograd_config.patch(cse=False):
        compiled: Any = compile_fx.compile_fx(
            graph, inputs, config_patches=dict(settings), decompositions=_Table(decompositions)
        )
    return compiled


def last_pass(rewrite: Callable[[fx.Graph], None], version: str) -> Any:
    """A value for `post_grad_custom_post_pass`. Its version is in the keys of Inductor's caches."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Pass(CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            rewrite(graph)

        def uuid(self) -> str:
            return version

    return Pass()


def inductors_decompositions() -> Decompositions:
    from torch._inductor import decomposition

    return decomposition.decompositions


def cpp_compiler() -> str:
    from torch._inductor import cpp_builder

    return cpp_builder.get_cpp_compiler()


def value_of(argument: Any) -> Any:
    """A node of a graph of ATen's operators as it was traced. Anything else is its own value."""
    return argument.meta.get("val") if isinstance(argument, fx.Node) else argument


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def takes_graphs(target: Any) -> bool:
    """Whether it is an operator of higher order, such as `torch.cond`."""
    return isinstance(target, torch._ops.HigherOrderOperator)


def leave_to_torch(node: fx.Node) -> None:
    """Have the compiled function call torch's own kernel for this node."""
    from torch._inductor import lowering

    node.meta["should_fallback"] = True
    operator: Any = node.target
    known = inductors_decompositions(), torch._decomp.decomposition_table
    if operator not in lowering.lowerings and any(operator in table for table in known):
        # Inductor registers any other operator when it meets it. For one that could be decomposed,
        # it may raise instead, as where the variable CI is set.
        lowering.make_fallback(
            operator, lowering.constrain_to_fx_strides, warn=False, override_decomp=True
        )


def roll_by_index(node: fx.Node) -> None:
    """Have a node of `aten.roll` read its input at shifted places. No shift may exceed its size."""
    node.target = _rolled


def _rolled(x: Any, shifts: Sequence[Any], dims: Sequence[int]) -> Any:
    from torch._inductor.ir import Pointwise
    from torch.utils._sympy.functions import ModularIndexing

    load, sizes = x.make_loader(), x.get_size()

    def element(index: Sequence[Any]) -> Any:
        source = list(index)
        for shift, dim in zip(shifts, dims, strict=True):
            ahead = -shift if shift <= 0 else sizes[dim] - shift  # In C++, -1 % 5 is -1.
            source[dim] = ModularIndexing(source[dim] + ahead, 1, sizes[dim])
        return load(source)

    return Pointwise.create(
        device=x.get_device(), dtype=x.get_dtype(), inner_fn=element, ranges=sizes
    )


# From torch 2.14, Inductor asks the second for the form of the result.
vars(_rolled).update(
    _inductor_lowering_function=True, _inductor_lowering_output_metadata_fn=torch.roll
)


@contextlib.contextmanager
def tracing_whole(operators: Iterable[Any]) -> Iterator[None]:
    """Keep the tracer from taking these operators apart before any table of ours is asked.

    Only tracing reads the kernels that this sets aside, and Dynamo lets one thread trace at a time.
    """
    keys = torch._C.DispatchKey
    kernels = {operator: dict(operator.py_kernels) for operator in operators}
    try:
        for operator in kernels:
            for key in (keys.Autograd, keys.CompositeImplicitAutograd):
                operator.py_kernels.pop(key, None)
                if operator._overloadname == "vec":
                    operator.py_kernels[key] = functools.partial(_upsampled, operator)
            operator._dispatch_cache.clear()
        yield
    finally:
        for operator, before in kernels.items():
            operator.py_kernels.clear()
            operator.py_kernels.update(before)
            operator._dispatch_cache.clear()


def _upsampled(operator: Any, x: Tensor, size: Any, *options: Any) -> Tensor:
    """What the overload `vec` of an interpolation does in C++, which takes no symbolic sizes."""
    from torch._decomp.decompositions import upsample_compute_output_size

    *flags, factors = options
    size = upsample_compute_output_size(x.shape, size, factors)
    return operator.overloadpacket.default(x, size, *flags, *(factors or ()))
