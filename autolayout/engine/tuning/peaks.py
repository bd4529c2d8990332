"""The memory that a candidate's run takes."""

import itertools
from typing import Any

import torch

from autolayout.engine.spec.containers import tensors_in
from autolayout.torch_api.tensors import storage_id


def result_bytes(result: Any) -> int:
    strided = [t for t in tensors_in(result) if t.layout is torch.strided]
    return sum({storage_id(t): t.untyped_storage().nbytes() for t in strided}.values())


def peak_beside(sizes: list[int], result: Any) -> int | None:
    """The working memory of a run, from what `recording_allocations` saw of it."""
    return max(max(itertools.accumulate(sizes)) - result_bytes(result), 0) if sizes else None
