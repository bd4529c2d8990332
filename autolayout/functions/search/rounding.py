"""A run of a function with other rounding errors, which shows how far they carry.

Another layout sums in another order. One operator then differs in its last bits, but a deep
network amplifies that, above all where a ReLU or a maximum falls the other way and changes a
gradient. No formula predicts it, so it is measured: each sum is given a random error of the size
that rounding can cause. This is known as Monte Carlo arithmetic.
"""

import contextlib
import itertools
import math
import re
from typing import Any

import torch
from torch import Tensor

from autolayout.engine.spec.containers import map_tensors, tensors_in
from autolayout.engine.spec.context import float32_precision
from autolayout.engine.tuning.noise import noise_like
from autolayout.functions.effects.probe import is_strided, reduction_length
from autolayout.torch_api.modes import watching_operators
from autolayout.torch_api.schemas import operator_name, written_arguments

# Each with the setting that may let it multiply float32 in a lower precision.
_SUMS = {
    "conv": re.compile(r"conv(olution|_|\dd)"),
    "rnn": re.compile(r"rnn|lstm|gru"),
    "matmul": re.compile(r"^_?(b?add)?b?m[mv]$|matmul|^linear|einsum|dot|attention|transformer"),
    "": re.compile(r"norm($|_)|softmax|sum|mean|avg_pool|^var|^std|fft"),
}
_ROUNDING_UNITS = {"tf32": 2.0**-11, "bf16": 2.0**-8}


def other_rounding(gain: float) -> contextlib.AbstractContextManager[None]:
    """Within the block, disturb the results of operators that sum. The noise is seeded.

    `gain` multiplies the part of the error that comes from the order of summation.
    """
    seeds = itertools.count()

    def on_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        _, name = operator_name(operator)
        kind = next((kind for kind, names in _SUMS.items() if names.search(name)), None)
        inputs = [tensor for tensor in tensors_in((args, kwargs)) if is_strided(tensor)]
        if kind is None or not inputs or (written_arguments(operator) and "norm" not in name):
            return result

        def disturbed(tensor: Tensor) -> Tensor:
            if not (is_strided(tensor) and (tensor.is_floating_point() or tensor.is_complex())):
                return tensor
            size = _relative_error(
                tensor, kind, gain * math.sqrt(reduction_length(name, inputs, tensor))
            )
            return tensor.addcmul(tensor, noise_like(tensor, next(seeds)), value=size)

        return map_tensors(result, disturbed)

    return watching_operators(on_operator)


def _relative_error(result: Tensor, kind: str, roundings: float) -> float:
    unit = torch.finfo(result.dtype).eps / 2
    accumulator = min(unit, torch.finfo(torch.float32).eps / 2)
    if kind and result.dtype.to_real() == torch.float32:
        unit = _ROUNDING_UNITS.get(float32_precision(result.device.type, kind), unit)
    return unit + accumulator * roundings
