"""What decoders write out has kernels: RMS norms, rotations, gates and attention over a cache."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.data_kinds import FINITE_KINDS, KINDS, like
from tests.graph.forcing import FEW, UNCOMPILED, Net, check, forced, launched
from tests.graph.test_differential import after, compare, of_each_kind, size_of
from tests.marks import needs_compiler

pytestmark = pytest.mark.usefixtures("as_a_model")

HALVES = [torch.bfloat16, torch.float16]


def llama_norm(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def gemma_norm(x, weight):
    squares = (x.float() * x.float()).mean(dim=-1, keepdim=True) + 1e-6
    return (x.float() * torch.pow(squares, -0.5) * (1 + weight.float())).type_as(x)


NORM_LOOK_ALIKES = {
    "another axis": lambda x: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-5),
    "without keepdim": lambda x: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-5),
    "another tensor": lambda x: x * torch.rsqrt((x + 1).pow(2).mean(-1, True) + 1e-5),
    "another power": lambda x: x * torch.pow(x.pow(2).mean(-1, True) + 1e-5, -1.5),
    "its factor is read": lambda x: (x * (y := torch.rsqrt(x.pow(2).mean(-1, True) + 1e-5)), y),
}


def normed(norm, width=40):
    parts = {"layer": nn.Linear(width, width), "scale": torch.rand(width)}
    return Net(lambda m, x: norm(m.layer(x), m.scale), **parts)


def assert_as_close(model, *args):
    """In 16 bits, each way is at least as close to float32's result as the plain call."""
    plain, compiled = model(*args), torch.compile(model, backend="autolayout")
    for way in FEW:
        with forced(*way) as ran:
            got = compiled(*args)
        exact = model.float()(*(x.float() if x.is_floating_point() else x for x in args))
        model.to(plain.dtype)
        assert ran and got.dtype == plain.dtype
        assert (got - exact).norm() <= 1.1 * (plain - exact).norm()


@pytest.mark.parametrize("norm", [llama_norm, gemma_norm])
def test_a_written_norm_needs_no_operator_of_torch(norm):
    assert not check(normed(norm), torch.randn(2, 3, 40)).left


@pytest.mark.parametrize("name", NORM_LOOK_ALIKES)
def test_what_only_looks_like_a_norm_is_right(name):
    assert "mean" in check(after(NORM_LOOK_ALIKES[name]), torch.randn(8, 8)).left


@needs_compiler
def test_a_written_norm_on_data_unlike_noise():
    scale = torch.rand(70)
    computed = compare(after(lambda x: llama_norm(x, scale.to(x.dtype))), of_each_kind(5, 70))
    assert computed >= set(FINITE_KINDS) - {"huge", "fill_value"}


def rotate(x, cos, sin, halves=lambda x: (x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :])):
    first, second = halves(x)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


@needs_compiler
@pytest.mark.parametrize("depth", [6, 80])
def test_rotations_on_data_unlike_noise(depth):
    def terms(model, x, cos, sin):
        return size_of(x * cos) + size_of(x.roll(depth // 2, -1) * sin)

    x, angles = torch.empty(2, 5, 3, depth).transpose(1, 2), torch.randn(2, 1, depth, 5).mT
    cases = {kind: [like(x, kind), angles.cos(), angles.sin()] for kind in KINDS}
    with launched() as kernels:
        assert compare(after(rotate), cases, terms, roundings=2) == set(cases)
    assert "rotary" in kernels


HALVINGS = {
    "chunks": (lambda x: x.chunk(2, -1), True),
    "swapped": (lambda x: x.chunk(2, -1)[::-1], False),
    "interleaved": (lambda x: (x[..., ::2], x[..., 1::2]), False),
    "of another tensor": (lambda x: (x + 1).chunk(2, -1), False),
}


@pytest.mark.parametrize("name", HALVINGS)
def test_only_the_two_halves_make_a_rotation(name):
    (halves, is_one), given = HALVINGS[name], torch.randn(3, 1, 2, 3, 8)
    found = check(after(lambda *args: rotate(*args, halves)), *given)
    assert any(node.fused == ["rotary"] for node in found.nodes) == is_one


def gated(width=40):
    parts = {name: nn.Linear(width, 70) for name in ("gate", "up")}
    return Net(lambda m, x: F.silu(m.gate(x)) * m.up(x), **parts)


@pytest.mark.parametrize("rows", [1, 3, 7, 30, 100])
def test_a_layer_takes_in_its_gate(rows):
    ways = [*UNCOMPILED, ("in_place", 0, True), ("packed", 0, True)]
    assert "linear + mul" in check(gated(200), torch.randn(rows, 200), ways=ways).fused


REPEATS = {
    "expanded": lambda x: x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2),
    "interleaved": lambda x: x.repeat_interleave(3, dim=1),
    "tiled": lambda x: x[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2),
}


def attending(repeat):
    return after(
        lambda q, k, v, mask: F.scaled_dot_product_attention(q, repeat(k), repeat(v), mask)
    )


@pytest.mark.parametrize("name", REPEATS)
@pytest.mark.parametrize(
    "batch, queries, keys, depth",
    [(1, 1, 700, 64), (2, 3, 65, 20), (3, 1, 1, 136), (2, 20, 20, 16)],
)
def test_shared_heads_are_not_repeated(batch, queries, keys, depth, name):
    q, (k, v) = torch.randn(batch, 9, queries, depth), torch.randn(2, batch, 3, keys + 4, depth)
    mask = torch.rand(batch, 1, queries, keys) < 0.7
    mask[0, 0, 0, : keys * 3 // 4] = False  # Whole blocks, and a whole part.
    found = check(attending(REPEATS[name]), q, k[:, :, :keys], v[:, :, :keys], mask)
    (attention,) = [node for node in found.nodes if type(node.op).__name__ == "Attention"]
    assert attention.inputs[1].shape[1] == (9 if name == "tiled" else 3)


def test_one_head_of_queries_may_read_all_repeated_heads():
    k, mask = torch.randn(2, 2, 9, 16), torch.randn(1, 9)
    check(attending(REPEATS["interleaved"]), torch.randn(2, 1, 1, 16), k, k + 1, mask)


def test_a_mask_that_is_made_twice_is_computed_once():
    def masks(x, y):
        seen = x > 0
        first, second, other = (torch.where(seen, y, fill) for fill in (0.0, 0.0, -0.0))
        return first + 1, second.add_(2), torch.where(seen, y, 0.0).T, 1 / other < 0

    found = check(after(masks), *torch.randn(2, 8, 8))
    assert sum(node.fused == ["where"] for node in found.nodes) == 2


@pytest.mark.parametrize("dtype", HALVES)
def test_in_16_bits_none_is_less_exact(dtype):
    x, heads = torch.randn(3, 40).to(dtype), torch.randn(3, 1, 3, 200, 32).to(dtype)
    for model in (normed(llama_norm), normed(gemma_norm), gated()):
        assert_as_close(model.to(dtype), x)
    assert_as_close(after(rotate).to(dtype), *heads)
    given = torch.randn(1, 9, 1, 32).to(dtype), *heads[1:], torch.rand(200) < 0.9
    assert_as_close(attending(REPEATS["expanded"]).to(dtype), *given[:3], given[3][None])


@needs_compiler
@pytest.mark.parametrize("threads", [3, 9])
def test_a_crew_of_more_threads_than_cores(threads, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    model = nn.Sequential(*(nn.Linear(300, 300) for _ in range(6))).eval()
    check(model, torch.randn(4, 300), ways=[("in_place", 0, True)] * 5)
