"""What a tuned transformer keeps beyond eager's: its copies of weights, and its arena."""

import gc

import torch

import autolayout
from autolayout.targets import kept_memory
from benchmarks import harness
from benchmarks.cases import models

_TRANSFORMERS = "minilm_query", "minilm_batch", "distilbert_query", "vit_base", "whisper_encoder"


def _tensor_bytes():
    """Of all the storages that Python can reach."""
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
    sizes = {}
    for x in tensors:
        if x.is_mkldnn:
            sizes[id(x)] = x.nbytes
        elif x.is_cpu:
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
    return sum(sizes.values())


def run(options):
    for name in [x for x in _TRANSFORMERS if x in options.names]:
        for dtype in (torch.float32, torch.bfloat16):
            harness.target(f"{name} in {dtype}", _share(name, dtype), at_most=15, unit="%")


def _share(name, dtype):
    torch.compiler.reset()
    kept_memory.release()
    model, x = models.load(name)
    model, x = model.to(dtype), x.to(dtype) if x.is_floating_point() else x
    before, fast = _tensor_bytes(), autolayout.dispatch(model)
    for _ in range(3):
        fast(x)
    return 100 * (_tensor_bytes() - before) / sum(x.nbytes for x in model.parameters())
