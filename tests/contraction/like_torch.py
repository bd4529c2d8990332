"""What it means for a call to be the same as torch's."""

import contextlib
import os
import subprocess
import sys
import textwrap
from unittest import mock

import pytest
import torch

import autolayout
from autolayout.targets.lookup import HOST
from tests.contraction.random_calls import assert_right, live_strides
from tests.marks import needs_compiler

STRATEGIES = ("native", "lowered", "chunked", pytest.param("compiled", marks=needs_compiler))

# Through the fixture `strategy`, each of them also runs in the mode "frozen", without timing.
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES, indirect=True)


def shares_memory(first, second):
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr() != 0


def assert_same_kind(result, expected, tensors, note=""):
    """Everything but the values."""
    assert type(result) is type(expected), note
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), note
    assert result.requires_grad == expected.requires_grad, note
    assert (result.is_conj(), result.is_neg()) == (expected.is_conj(), expected.is_neg()), note
    if result.numel():
        assert live_strides(result) == live_strides(expected), note
        for tensor in tensors:
            assert shares_memory(result, tensor) == shares_memory(expected, tensor), note


def assert_like_torch(equation, tensors, **options):
    """The same result as torch, or the same type of exception."""
    note = f"{equation} {[(tuple(x.shape), x.stride(), x.dtype) for x in tensors]}"
    try:
        expected = torch.einsum(equation, *tensors)
    except Exception as theirs:
        with pytest.raises(Exception) as ours:
            autolayout.einsum(equation, *tensors, **options)
        assert ours.type is type(theirs), note
        return None
    result = autolayout.einsum(equation, *tensors, **options)
    assert_same_kind(result, expected, tensors, note)
    if all(tensor.dtype == result.dtype for tensor in tensors):
        assert_right(result, equation, tensors)
    else:
        assert_close_in_coarsest(result, equation, tensors)
    return result


def assert_close_in_coarsest(result, equation, tensors, also=()):
    """Mixed dtypes: each step may round to the least precise of them."""
    dtypes = {result.dtype, *also, *(tensor.dtype for tensor in tensors)}
    epsilons = [torch.finfo(x).eps for x in dtypes if x.is_floating_point or x.is_complex]
    if not epsilons:
        assert torch.equal(result, torch.einsum(equation, *tensors)), equation
        return
    wide = [tensor.detach().to(torch.complex128) for tensor in tensors]
    bound = torch.einsum(equation, *[tensor.abs() for tensor in wide])
    error = (result.detach().to(torch.complex128) - torch.einsum(equation, *wide)).abs()
    underflow = torch.finfo(torch.float16).tiny if torch.float16 in dtypes else 0.0
    assert (error <= 4 * len(tensors) * max(epsilons) * (bound + underflow)).all(), equation


def run_script(source, **variables):
    """Run Python source in a fresh process, where our warning is an error. Returns its output."""
    prelude = (
        "import warnings, torch, autolayout\n"
        "warnings.simplefilter('error', autolayout.AutolayoutWarning)\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(source)],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def counting_launches():
    """Yields a list that gets an entry for each entry into compiled code, in programs bound within
    the block: the kernel, or None if there are several."""
    launches, bind = [], HOST.bind

    def counted(operations, program):
        action = bind(operations, program)
        kernel = getattr(operations[0], "kernel", None) if len(operations) == 1 else None
        return lambda slots: (launches.append(kernel), action(slots))

    with mock.patch.object(HOST, "bind", counted):
        yield launches
