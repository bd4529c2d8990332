"""What we need from a kind of device, behind one interface that tests can replace."""

import functools
import itertools
import platform
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

from autolayout.hardware.memory import free_host_bytes
from autolayout.support.interrupts import own
from autolayout.torch_api.profiling import recording_allocations
from autolayout.units import MemoryLimit

# Every time that the tuner sees on the host comes from here; tests inject their own.
clock: Callable[[], float] = time.perf_counter

CPU, META = torch.device("cpu"), torch.device("meta")

_CUDA_HEADROOM_BYTES = 64 << 20  # For the allocator's segments and cuBLAS's workspace.


class Backend:
    """The CPU, and the base of the other devices."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def model(self) -> str:
        """The accelerator's model, for the key of a plan. Empty for the CPU."""
        return ""

    def timing_obstacle(self) -> str | None:
        """Why nothing can be timed on this device now, if so."""
        return None

    def is_capturing(self) -> bool:
        """Whether work is recorded for a graph, so that nothing may wait or read a value."""
        return False

    def synchronize(self) -> None:
        """Wait for all queued work."""

    def seconds(self, run: Callable[[], object]) -> float:
        """How long `run` takes, queued work included."""
        self.synchronize()
        start = clock()
        run()
        self.synchronize()
        return clock() - start

    def peak_bytes(self, run: Callable[[], object]) -> int | None:
        """The most that `run` holds on this device at one time, if that can be measured."""
        with recording_allocations() as sizes:
            run()
        return max(itertools.accumulate(sizes), default=None)

    def free_bytes(self) -> int | None:
        """The bytes that can still be allocated, if known."""
        return free_host_bytes()

    def allowed_bytes(self, limit: MemoryLimit) -> int | None:
        """`limit` in bytes, now. None is no limit."""
        if limit.share is None:
            return limit.nbytes
        free = self.free_bytes()
        return None if free is None else int(free * limit.share)


class Accelerator(Backend):
    """Any device that `torch.accelerator` knows."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.module: Any = getattr(torch, device.type, None)

    def model(self) -> str:
        name = getattr(self.module, "get_device_name", None)
        return name(self.device) if name else self.device.type

    def timing_obstacle(self) -> str | None:
        try:
            self.synchronize()
        except own(RuntimeError, ValueError):
            return f"{self.device.type} devices cannot be synchronised"
        return None

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.device)

    def peak_bytes(self, run: Callable[[], object]) -> int | None:
        try:
            self.module.reset_peak_memory_stats(self.device)
            before = self.module.memory_allocated(self.device)
        except own(AttributeError, RuntimeError):  # The device or its allocator keeps none.
            run()
            return None
        run()
        return self.module.max_memory_allocated(self.device) - before

    def free_bytes(self) -> int | None:
        accelerator = torch.accelerator
        try:
            free, _ = accelerator.get_memory_info(self.device)
            held = accelerator.memory_reserved(self.device)
            return free + held - accelerator.memory_allocated(self.device)
        except own(RuntimeError, ValueError):
            return None


class Cuda(Accelerator):
    """CUDA and ROCm."""

    def timing_obstacle(self) -> str | None:
        return "a CUDA graph is being captured" if self.is_capturing() else None

    def is_capturing(self) -> bool:
        with self.module.device(self.device):
            return self.module.is_current_stream_capturing()

    def synchronize(self) -> None:
        self.module.synchronize(self.device)

    def free_bytes(self) -> int | None:
        cuda, device = self.module, self.device
        if not cuda.is_available():  # A call on meta tensors may be planned for an absent GPU.
            return None
        free, total = cuda.mem_get_info(device)
        share = int(total * cuda.get_per_process_memory_fraction(device.index))
        try:
            ours = min(free + cuda.memory_reserved(device), share) - cuda.memory_allocated(device)
        except own(RuntimeError):  # A pluggable allocator keeps no statistics.
            return None
        return max(ours - _CUDA_HEADROOM_BYTES, ours // 2, 0)

    def seconds(self, run: Callable[[], object]) -> float:
        stream = self.module.current_stream(self.device)
        start, end = self.module.Event(enable_timing=True), self.module.Event(enable_timing=True)
        self.synchronize()
        start.record(stream)
        run()
        end.record(stream)
        end.synchronize()
        return start.elapsed_time(end) / 1000


BACKENDS: dict[str, type[Backend]] = {"cpu": Backend, "meta": Backend, "cuda": Cuda}


@functools.cache
def registers() -> tuple[int, int]:
    """The number of the CPU's vector registers, and the bytes in each."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability in ("AVX512", "AVX2"):
        return (32, 64) if capability == "AVX512" else (16, 32)
    return (32 if platform.machine() in ("aarch64", "arm64") else 16), 16


def stopwatch_for(backends: Iterable[Backend]) -> Callable[[Callable[[], object]], float]:
    """Times work that may be queued on any of these devices."""
    host = backend_for(torch.device("cpu"))
    accelerators = [backend for backend in backends if backend is not host]
    if len(accelerators) < 2:
        return (accelerators or [host])[0].seconds

    def finish(run: Callable[[], object]) -> None:
        run()
        for backend in accelerators:
            backend.synchronize()

    def seconds(run: Callable[[], object]) -> float:
        finish(lambda: None)
        return host.seconds(lambda: finish(run))

    return seconds


def with_index(device: torch.device) -> torch.device:
    """`"cuda"` as the GPU that is current now, if there is one."""
    module: Any = getattr(torch, device.type, None)
    if device.index is not None or device.type == "cpu" or not hasattr(module, "current_device"):
        return device
    return torch.device(device.type, module.current_device()) if module.is_available() else device


@functools.cache
def backend_for(device: torch.device) -> Backend:
    return BACKENDS.get(device.type, Accelerator)(device)


def is_present(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type == device.type


@functools.cache
def cpu_has(instructions: str) -> bool:
    """By torch's name for them, such as `avx512_bf16`."""
    return bool(torch.cpu.get_capabilities().get(instructions))
