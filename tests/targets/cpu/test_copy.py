"""The one kernel for copies, forced."""

import random

import pytest
import torch

from autolayout.hardware.devices import CPU
from autolayout.program.builder import Builder
from autolayout.program.operations import Launch
from autolayout.targets.cpu.routines import copy
from autolayout.targets.runner import Runner
from tests.marks import needs_compiler

pytestmark = needs_compiler

SAME = [torch.bool, torch.bfloat16, torch.int32, torch.float32, torch.complex64, torch.complex128]
WIDENING = [(torch.float16, torch.float32), (torch.bfloat16, torch.float32)]
PAIRS = [*((x, x) for x in SAME), *WIDENING, *(pair[::-1] for pair in WIDENING)]


def any_bits(shape, dtype):
    """With NaNs, infinities and subnormal numbers among them."""
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(2 if dtype is torch.bool else 256, size, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize(("source", "target"), PAIRS, ids=str)
def test_it_gives_the_bits_of_torchs_copy(source, target, shared_kernels):
    rng = random.Random(str(source))
    for _ in range(60):
        shape = [rng.choice((1, 2, 3, 3, 5, 9, 16, 17, 70, 131)) for _ in range(rng.randint(1, 3))]
        x = any_bits([2 * size for size in shape], source)
        x = x[tuple(rng.choice((slice(n), slice(n), slice(0, None, 2))) for n in shape)]
        x = x.permute(rng.sample(range(x.dim()), x.dim()))
        x = x.expand(5, *x.shape) if rng.random() < 0.2 else x
        builder = Builder(copy.launch_of)
        given = builder.given(x.shape, x.stride(), source)
        out = builder.new(x.shape, target, rng.sample(range(x.dim()), x.dim()))
        builder.copy(given, out)
        program = builder.finish([out])
        assert [type(each) for each in program.operations] == [Launch]
        got, want = Runner(program, CPU)([x]).flatten(), x.to(target).flatten()
        if source != target:  # Torch makes a signalling NaN quiet.
            assert torch.equal(got.isnan(), want.isnan())
            got, want = got[~got.isnan()], want[~want.isnan()]
        bits = [each.clone(memory_format=torch.contiguous_format) for each in (got, want)]
        assert torch.equal(*(each.view(torch.uint8) for each in bits)), (x.shape, x.stride())


def test_other_conversions_are_left_to_torch():
    builder = Builder(copy.launch_of)
    x = builder.given((9, 9), (1, 9), torch.int32)
    builder.copy(x, out := builder.new(x.shape, torch.float32))
    program, given = builder.finish([out]), torch.arange(81, dtype=torch.int32).view(9, 9).T
    assert not program.kernels and torch.equal(Runner(program, CPU)([given]), given.float())
