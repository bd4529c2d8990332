"""The state of torch that changes what a call computes, and the machine that it runs on."""

import functools
import platform
import subprocess
from collections.abc import Hashable
from pathlib import Path

import torch

from autolayout.engine.spec.argument_spec import CONV_PRECISION, Fields, Machine
from autolayout.hardware.devices import Backend, backend_for
from autolayout.support.interrupts import own
from autolayout.torch_api.modes import any_autocast_enabled, deterministic_mode, fp32_precision

_threads = torch.get_num_threads
_HAS_CUDA = torch.backends.cuda.is_built()


def context_signature() -> Hashable:
    """The exact context, built on every call. Equal values imply equal `context_fields`."""
    return (
        _threads(),
        deterministic_mode(),
        fp32_precision("mkldnn", "matmul"),
        fp32_precision("mkldnn", "conv"),
        _HAS_CUDA and cuda_precisions(),
        any_autocast_enabled() and _autocast_dtypes(),
    )


def cuda_precisions() -> tuple[str, str]:
    return fp32_precision("cuda", "matmul"), fp32_precision("cuda", "conv")


def _autocast_dtypes() -> tuple[torch.dtype | None, ...]:
    accelerator = torch.accelerator.current_accelerator()
    kinds = ("cpu",) if accelerator is None else ("cpu", accelerator.type)
    return tuple(autocast_dtype(kind) for kind in kinds)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype that autocast lowers to on this kind of device, or None if it is off."""
    if (
        any_autocast_enabled()
        and torch.amp.is_autocast_available(device_type)
        and torch.is_autocast_enabled(device_type)
    ):
        return torch.get_autocast_dtype(device_type)
    return None


def float32_precision(device_type: str, operation: str = "matmul") -> str:
    """`"ieee"`, or the lower precision that is allowed in a `matmul`, a `conv` or an `rnn`."""
    precision = fp32_precision("cuda" if device_type == "cuda" else "mkldnn", operation)
    return "ieee" if precision == "none" else precision


def convolution_fields(device: torch.device) -> Fields:
    """The precision of convolutions, unless it is torch's default: 0.1.0 had no such field."""
    precision = float32_precision(device.type, "conv")
    default = "tf32" if device.type == "cuda" else "ieee"
    return () if precision == default else ((CONV_PRECISION, precision),)


def context_fields(device: torch.device) -> Fields:
    """The context of a call on `device`.

    Deterministic mode is absent: nothing is timed under it, so the dispatcher keeps it apart.
    """
    autocast = autocast_dtype(device.type)
    return (
        ("autocast", str(autocast).removeprefix("torch.") if autocast else "off"),
        ("matmul_precision", float32_precision(device.type)),
    )


def this_machine(device: torch.device) -> Machine:
    """The machine, as a call that computes on `device` sees it."""
    return _machine(backend_for(device), _threads())


@functools.cache
def _machine(backend: Backend, threads: int) -> Machine:
    return Machine(
        cpu=_cpu_model(),
        capability=torch.backends.cpu.get_cpu_capability(),
        accelerator=backend.model(),
        torch=".".join(torch.__version__.split(".")[:2]),
        threads=threads,
    )


@functools.cache
def _cpu_model() -> str:
    try:
        if platform.system() == "Darwin":
            command = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
        first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except own(OSError, subprocess.SubprocessError):
        return platform.processor() or platform.machine()
    pairs = (line.partition(":") for line in first_core.splitlines())
    info = {name.strip(): value.strip() for name, _, value in pairs}
    # Virtual machines give several generations one name; the numbers tell them apart.
    numbers = [info[n] for n in ("cpu family", "model", "CPU implementer", "CPU part") if n in info]
    return f"{info.get('model name', platform.machine())} ({'/'.join(numbers)})"
