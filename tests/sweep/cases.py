"""Calls from torch's OpInfo and ModuleInfo tables. Importing these freezes `torch.backends`."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

from tests.sweep.layouts import Call, strided_tensors, with_tensors

_SAMPLES_READ = 80
_MAX_ELEMENTS = 300_000
_OTHER_DTYPES = (torch.float64, torch.complex64, torch.int64, torch.bool)


@dataclass(frozen=True)
class Case:
    function: Callable
    call: Call


def entries(dtype: torch.dtype, samples: int) -> dict[str, Callable[[], Iterator[Case]]]:
    """Each operator and module by name, with the function that makes its cases."""
    found = {}
    for info in op_db:
        name = f"{info.name}.{info.variant_test_name}".rstrip(".")
        found[name] = functools.partial(_operator_cases, info, dtype, samples)
    for info in module_db:
        found[info.name] = functools.partial(_module_cases, info, dtype, samples)
    return found


def _operator_cases(info, dtype: torch.dtype, samples: int) -> Iterator[Case]:
    choices = (dtype, *_OTHER_DTYPES) if dtype is torch.float32 else (dtype,)
    dtype = next((each for each in choices if each in info.supported_dtypes("cpu")), None)
    if dtype is None:
        return
    grad = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    grad = grad and (dtype.is_floating_point or dtype.is_complex)
    inputs = info.sample_inputs("cpu", dtype, requires_grad=grad)
    cases = _spread((Case(info.op, _call_of(sample)) for sample in inputs), samples)
    yield from cases
    if cases and info.inplace_variant is not None:
        yield Case(info.inplace_variant, with_tensors(cases[0].call, torch.Tensor.detach))
    if info.error_inputs_func is not None:
        for bad in itertools.islice(info.error_inputs("cpu"), 2):
            yield Case(info.op, _call_of(bad.sample_input))


def _call_of(sample) -> Call:
    return Call((sample.input, *sample.args), sample.kwargs)


def _module_cases(info, dtype: torch.dtype, samples: int) -> Iterator[Case]:
    if dtype not in info.dtypes:
        return
    for training in (True, False) if info.train_and_eval_differ else (True,):
        inputs = info.module_inputs_func(
            info, device="cpu", dtype=dtype, requires_grad=True, training=training
        )
        cases = (
            Case(
                info.module_cls(*each.constructor_input.args, **each.constructor_input.kwargs)
                .to(dtype)
                .train(training),
                Call(each.forward_input.args, each.forward_input.kwargs),
            )
            for each in inputs
            if each.forward_input is not None
        )
        yield from _spread(cases, samples)


def _spread(cases: Iterable[Case], count: int) -> list[Case]:
    """Evenly spaced small cases, among those that have a layout to change if there are any."""
    small = [
        case
        for case in itertools.islice(cases, _SAMPLES_READ)
        if sum(tensor.numel() for tensor in strided_tensors(case.call)) < _MAX_ELEMENTS
    ]
    pool = [case for case in small if any(map(_has_layouts, strided_tensors(case.call)))] or small
    count = min(count, len(pool))
    return [pool[len(pool) * (index + 1) // count - 1] for index in range(count)]


def _has_layouts(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and sum(size > 1 for size in tensor.shape) > 1
