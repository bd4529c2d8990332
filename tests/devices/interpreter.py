"""Runs our Triton kernels in Triton's interpreter, on the host's memory.

The interpreter has no libdevice, and gets bfloat16, `fma` and the broadcast of a truth wrong. Those
parts are replaced here.
"""

import os
import pickle

import numpy as np
import torch

from autolayout.layers.fused.nest import FUNCTIONS
from autolayout.targets.cuda import toolchain

IS_ON = os.environ.get("TRITON_INTERPRET") == "1"


def start(run, blocks, args):
    with np.errstate(all="ignore"):
        run(*args, grid=(blocks,), warmup=False)


def install():
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    def by_torch(function):
        def call(*tensors):
            made = function(*[torch.from_numpy(np.array(x.handle.data)) for x in tensors]).numpy()
            dtype = tensors[0].dtype
            kind = (
                tl.block_type(dtype, list(made.shape)) if any(x.shape for x in tensors) else dtype
            )
            return tl.tensor(interpreter.TensorHandle(made, dtype), kind)

        return call

    def in_float32(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        widened = (handle.data.astype(np.uint32) << 16).view(np.float32)
        return interpreter.TensorHandle(widened, tl.float32)

    def cast(self, handle, kind):
        handle = in_float32(handle)
        if kind.scalar != tl.bfloat16:
            return usual_cast(self, handle, kind)
        rounded = torch.from_numpy(np.array(handle.data)).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(rounded, tl.bfloat16)

    def splat(self, kind, handle):
        data = np.full(kind.shape, handle.data.item(), handle.data.dtype)
        return interpreter.TensorHandle(data, handle.dtype.scalar)

    def fma(self, x, y, z):
        exact = x.data.astype(np.longdouble) * y.data + z.data
        return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    def patch_tensor(tensor, scope):
        usual_patch(tensor, scope)  # Its `int` of an array of one element fails with NumPy 2.4.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    for name in (*FUNCTIONS, "rint"):
        setattr(libdevice, name, by_torch(getattr(torch, name.replace("rint", "round"))))
    builder = interpreter.InterpreterBuilder
    usual_cast, usual_dot = builder.cast_impl, builder.create_dot
    usual_patch, interpreter._patch_lang_tensor = interpreter._patch_lang_tensor, patch_tensor
    builder.cast_impl, builder.create_splat, builder.create_fma = cast, splat, fma
    builder.create_dot = lambda self, x, y, *rest: usual_dot(self, *map(in_float32, (x, y)), *rest)
    if path := os.environ.get("RECORDED_FUNCTIONS"):
        _record(path)


def _record(path):
    """Append each function that is built to a file, for `triton_check` to compile."""
    usual = toolchain.build

    def build(function):
        with open(path, "ab") as file:
            file.write(pickle.dumps(function))
        return usual(function)

    toolchain.build = build
