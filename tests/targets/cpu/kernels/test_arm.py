"""The kernels as an Arm CPU gets them: compiled by zig, and run under qemu's emulation."""

import importlib.util
import platform
import random
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch

from autolayout.hardware.devices import registers
from autolayout.targets import calls
from autolayout.targets.cpu.kernels import compiler, toolchain
from autolayout.targets.cpu.kernels.sequence import Sequencer
from autolayout.targets.lookup import HOST
from autolayout.torch_api.tensors import storage_id
from tests.contraction.lowerings import test_lowerings as lowerings

pytestmark = pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and importlib.util.find_spec("ziglang")),
    reason="needs qemu-user and the extra `compiler`",
)

# Reads the kernel's number, its pointers' offsets and its parameters, then all memory. Threads
# take turns.
MAIN = """
typedef bool (*Kernel)(Index*, char**);
Kernel KERNELS[] = {TABLE};
extern "C" long read(int, void*, unsigned long), write(int, const void*, unsigned long);
static Index words[1 << 24];
static int pool(Index begin, Index end, Index, Body body, void* job) {
  while (end-- > begin) body(end, end + 1, job);
  return 0;
}
int main() {
  char* bytes = (char*)words;
  long size = 0;
  for (long got; (got = read(0, bytes + size, sizeof words - size)) > 0;) size += got;
  words[5] = (Index)pool;
  const Index* at = words;
  char* pointers[] = {bytes + at[1], bytes + at[2], bytes + at[3], bytes + at[4]};
  KERNELS[at[0]](words + 5, pointers);
  for (long done = 0; done < size;) done += write(1, bytes + done, size - done);
}
"""


def build(kernels, program):
    headers = dict.fromkeys(text for kernel in kernels for text in kernel.headers())
    texts = [f"namespace n{i} {{ {kernel.text(f'k{i}')} }}" for i, kernel in enumerate(kernels)]
    table = ", ".join(f"(Kernel)n{i}::k{i}" for i in range(len(kernels)))
    (source := program.with_suffix(".cpp")).write_text(
        "\n".join([*headers, *texts, MAIN.replace("TABLE", table)])
    )
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-musl", "-g0"]
    subprocess.run([*zig, *compiler._COMMON.split(), source, "-o", program], check=True)


def launcher(executable, kernels):
    def bind(operations, program):
        def pointed(window, slots):
            """A tensor that starts where the window does."""
            return calls._getter(window._replace(shape=(1,), strides=(1,)), program)(slots)

        def call(operation, slots):
            packed = operation.parameters.packed()
            numbers = struct.unpack(f"{len(packed) // 8}q", packed)[1:]
            tensors = [pointed(x, slots) for x in operation.windows]
            storages = {storage_id(x): x.untyped_storage() for x in tensors}
            memory = {key: torch.empty(0, dtype=torch.uint8).set_(x) for key, x in storages.items()}
            starts, data = {}, bytearray(8 * (6 + len(numbers)))
            for key, content in memory.items():
                data += bytes(-len(data) % 64)
                starts[key] = len(data)
                data += content.numpy().tobytes()
            offsets = [starts[storage_id(x)] + x.storage_offset() * x.itemsize for x in tensors]
            head = [kernels.index(operation.kernel), *[*offsets, 0, 0][:4], 0, *numbers]
            struct.pack_into(f"{len(head)}q", data, 0, *head)
            done = subprocess.run(
                ["qemu-aarch64", executable], input=data, capture_output=True, check=True
            )
            for key, content in memory.items():
                content.numpy()[:] = np.frombuffer(done.stdout, np.uint8, len(content), starts[key])

        return lambda slots: [call(operation, slots) for operation in operations]

    return bind


@pytest.mark.parametrize("dtype", lowerings.DTYPES, ids=str)
def test_kernels(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    registers.cache_clear()
    try:
        rng = random.Random(str(dtype))
        big = {"operands": 2, "sizes": lowerings.MATRIX_SIZES, "labels": 3, "max_volume": 400_000}
        cases = [lowerings.forced(rng, "loops", dtype, n % 2) for n in range(10)]
        cases += [
            lowerings.forced(rng, x, dtype, False, **big) for x in ["loops", "tiles", "indexed"] * 4
        ]
    finally:
        registers.cache_clear()
    used = [kernel for *_, bound in cases for kernel in bound.kernels()]
    kernels = [kernel for kernel in dict.fromkeys(used) if kernel != Sequencer()]
    build(kernels, tmp_path / "kernels")
    monkeypatch.setattr(toolchain, "load", lambda _: None)
    monkeypatch.setattr(HOST, "bind", launcher(tmp_path / "kernels", kernels))
    lowerings.check_all(cases)
