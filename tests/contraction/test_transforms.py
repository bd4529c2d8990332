"""Under compilers, tracers and transforms, and on unusual tensors, torch makes the call."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import autolayout
from tests.contraction.like_torch import run_script
from tests.marks import needs_torchscript

pytestmark = [
    pytest.mark.usefixtures("frozen"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning"),
]


def product(x, y):
    return autolayout.einsum("ij,jk->ik", x, y)


def pair(**options):
    return torch.randn(3, 4, **options), torch.randn(4, 5, **options)


class Product(torch.nn.Module):
    def forward(self, x, y):
        return product(x, y)


FORMS = {
    "equation": product,
    "sublists": lambda x, y: autolayout.einsum(x, [..., 1], y, [1, 2], [..., 2]),
    "list": lambda x, y: autolayout.einsum("ij,jk", [x, y]),
    "three": lambda x, y: autolayout.einsum("ij,jk,k->ik", x, y, torch.ones(5)),
    "options": lambda x, y: autolayout.einsum(
        "ij,jk", x, y, layout="contiguous", strategies=["lowered"], memory_limit="1GiB"
    ),
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("form", FORMS)
def test_compile(form, backend):
    torch.compiler.reset()
    x, y = pair(requires_grad=True)
    result = torch.compile(FORMS[form], fullgraph=True, backend=backend)(x, y)
    assert_close(result, x @ y)
    gradients = [torch.autograd.grad(z.sum(), [x, y]) for z in (result, x @ y)]
    assert_close(*gradients)


def test_compile_with_out_arrays_and_dynamic_sizes():
    def function(x, y, out):
        return autolayout.einsum("ij,jk", x, y, out=out)

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in (3, 6):
        x, y, out = torch.randn(rows, 4), torch.randn(4, 5), torch.empty(rows, 5)
        compiled(x, y.numpy(), out)
        assert_close(out, x @ y)


def test_compile_as_the_first_use():
    source = """
        @torch.compile(fullgraph=True, backend="eager")
        def function(x):
            return autolayout.einsum("ij,ij->", x, x)

        print(function(torch.ones(2, 3)).item())
    """
    assert float(run_script(source)) == 6


@pytest.mark.parametrize(
    "tracer",
    [
        pytest.param(lambda *given: torch.jit.trace(*given), marks=needs_torchscript),
        pytest.param(lambda module, _: torch.jit.script(module), marks=needs_torchscript),
        lambda module, _: torch.fx.symbolic_trace(module),
        lambda module, inputs: make_fx(module, tracing_mode="symbolic")(*inputs),
        lambda module, inputs: torch.export.export(module, inputs, strict=False).module(),
        lambda module, inputs: torch.export.export(module, inputs, strict=True).module(),
    ],
    ids=["trace", "script", "fx", "make_fx", "export", "strict export"],
)
def test_tracers(tracer):
    product(*pair())  # A binding that exists must not be used.
    traced = tracer(Product(), pair())
    x, y = pair()
    assert_close(traced(x, y), x @ y)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x, y: torch.vmap(f, (0, None))(torch.stack([x, 2 * x]), y),
        lambda f, x, y: torch.func.grad(lambda x: f(x, y).square().sum())(x),
        lambda f, x, y: torch.func.jvp(f, (x, y), (x, y)),
        lambda f, x, y: torch.func.jacrev(f)(x, y),
        lambda f, x, y: torch.func.hessian(lambda x: f(x, y).sin().sum())(x),
        lambda f, x, y: torch.func.functionalize(f)(x, y),
    ],
    ids=["vmap", "grad", "jvp", "jacrev", "hessian", "functionalize"],
)
def test_function_transforms(transform):
    x, y = pair()
    product(x, y)
    assert_close(transform(product, x, y), transform(torch.mm, x, y))


def test_meta_tensors():
    x, y = pair(device="meta", requires_grad=True)
    result, expected = autolayout.einsum("ij,jk->ki", x, y), torch.einsum("ij,jk->ki", x, y)
    assert (result.is_meta, result.shape, result.stride()) == (True, (5, 3), expected.stride())
    assert torch.autograd.grad(result.sum(), x)[0].shape == x.shape


def test_fake_tensors():
    with FakeTensorMode():
        x, y = pair()
        inside = product(x, y)
    for result in (inside, product(x, y)):
        assert (type(result), result.shape) == (type(x), (3, 5))


@pytest.mark.parametrize("mode", ["frozen", "tune"])
def test_a_default_device_does_not_move_the_work(mode):
    x, y, z = torch.randn(3, 6, 6).double()
    with autolayout.configure(mode=mode, effort="quick"), torch.device("meta"):
        result = autolayout.einsum("ij,jk,kl->li", x, y, z, strategies=["lowered"])
    assert_close(result, (x @ y @ z).T)


def test_subclasses_see_the_call_of_torch():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    x, y = pair()
    result = product(x.as_subclass(Watched), y)
    assert seen == [torch.einsum]
    assert type(result) is Watched
    assert_close(result.as_subclass(torch.Tensor), x @ y)


def test_modes_see_the_work():
    x, y = pair()
    product(x, y)
    with FlopCounterMode(display=False) as counter:
        product(x, y)
    assert counter.get_total_flops() == 2 * 3 * 4 * 5


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("equation", ["ij,jk->ik", "ij->ji", "ij->"])
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda x: torch.nested.as_nested_tensor(list(x)),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.to(torch.complex32),
        lambda x: x.abs().to(torch.uint16),
    ],
    ids=["coo", "csr", "nested", "float8", "complex32", "uint16"],
)
def test_other_kinds_of_tensor(convert, equation):
    tensors = [convert(torch.eye(3)) for _ in equation.split(",")]
    try:
        expected = torch.einsum(equation, *tensors)
    except Exception as theirs:
        with pytest.raises(type(theirs)):
            autolayout.einsum(equation, *tensors)
    else:
        assert repr(autolayout.einsum(equation, *tensors)) == repr(expected)
