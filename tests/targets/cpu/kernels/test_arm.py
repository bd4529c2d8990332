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
from autolayout.targets.cpu.routines.routine import tiled
from autolayout.targets.lookup import HOST
from autolayout.torch_api.tensors import storage_id
from tests.contraction.lowerings import test_lowerings as lowerings
from tests.targets.cpu import products

pytestmark = pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and importlib.util.find_spec("ziglang")),
    reason="needs qemu-user and the extra `compiler`",
)

# Reads the kernel's number, its 16 pointers' offsets and its parameters, then all memory. An
# offset of 0 is a null pointer. Threads take turns.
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
  words[17] = (Index)pool;
  char* pointers[16];
  for (int i = 0; i < 16; i++) pointers[i] = words[1 + i] ? bytes + words[1 + i] : 0;
  if (!KERNELS[words[0]](words + 17, pointers)) return 1;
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
            return calls.getter(window._replace(shape=(1,), strides=(1,)), program)(slots)

        def call(operation, slots):
            packed = operation.parameters.packed()
            numbers = struct.unpack(f"{len(packed) // 8}q", packed)[1:]
            tensors = [pointed(x, slots) for x in operation.windows if x]
            storages = {storage_id(x): x.untyped_storage() for x in tensors}
            memory = {key: torch.empty(0, dtype=torch.uint8).set_(x) for key, x in storages.items()}
            starts, data = {}, bytearray(8 * (18 + len(numbers)))
            for key, content in memory.items():
                data += bytes(-len(data) % 64)
                starts[key] = len(data)
                data += content.numpy().tobytes()
            places = (starts[storage_id(x)] + x.storage_offset() * x.itemsize for x in tensors)
            offsets = [next(places) if x else 0 for x in (*operation.windows, *[None] * 16)]
            head = [kernels.index(operation.kernel), *offsets[:16], 0, *numbers]
            struct.pack_into(f"{len(head)}q", data, 0, *head)
            done = subprocess.run(
                ["qemu-aarch64", executable], input=data, capture_output=True, check=True
            )
            for key, content in memory.items():
                content.numpy()[:] = np.frombuffer(done.stdout, np.uint8, len(content), starts[key])

        return lambda slots: [call(operation, slots) for operation in operations]

    return bind


@pytest.fixture
def emulate(tmp_path, monkeypatch):
    """Programs are made for Arm. Given some, it builds their kernels, which then run under qemu."""

    def prepare(runners):
        used = [kernel for runner in runners for kernel in runner.kernels()]
        kernels = [kernel for kernel in dict.fromkeys(used) if kernel != Sequencer()]
        build(kernels, tmp_path / "kernels")
        monkeypatch.setattr(toolchain, "load", lambda _: None)
        monkeypatch.setattr(HOST, "bind", launcher(tmp_path / "kernels", kernels))

    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    registers.cache_clear(), tiled.cache_clear()
    yield prepare
    registers.cache_clear(), tiled.cache_clear()


@pytest.mark.parametrize("dtype", lowerings.DTYPES, ids=str)
def test_kernels(dtype, emulate):
    rng = random.Random(str(dtype))
    big = {"operands": 2, "sizes": lowerings.MATRIX_SIZES, "labels": 3, "max_volume": 400_000}
    cases = [lowerings.forced(rng, "loops", dtype, n % 2) for n in range(10)]
    cases += [
        lowerings.forced(rng, x, dtype, False, **big) for x in ["loops", "tiles", "indexed"] * 4
    ]
    emulate([bound for *_, bound in cases])
    lowerings.check_all(cases)


@pytest.mark.parametrize("dtype", products.DTYPES, ids=str)
def test_weights_read_in_place(dtype, emulate):
    cases = list(products.exact_cases(dtype, products.SIZES[::3]))
    emulate([runner for runner, *_ in cases])
    for runner, args, want in cases:
        assert runner.program.kernels[0].width == 4
        assert torch.equal(runner(args), want)
