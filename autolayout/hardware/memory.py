"""How much host memory is free, container limits included, and what running out looks like."""

import functools
import sys
from pathlib import Path

import psutil
import torch

from autolayout.errors import MemoryLimitError
from autolayout.support.interrupts import own

SURELY_FREE_BYTES = 32 << 20  # Asking the system takes longer than a call this small.
_ALWAYS_SPARE_BYTES = 16 << 20  # Asking the system takes as long as touching this much.
_SPARE_FACTOR = 8
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")
# The limit, the use, and the line of memory.stat that counts file pages, which can be reclaimed.
_VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_VERSION_2 = ("memory.max", "memory.current", "")
# On the CPU, by its allocator, and on Apple's GPU, torch raises a plain `RuntimeError`.
_OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "MPS backend out of memory")


class DeviceMemoryError(MemoryLimitError, torch.OutOfMemoryError):
    """An accelerator has too little free memory. Handlers of torch's own error catch it too."""

    @classmethod
    def of(cls, device: torch.device, cause: Exception) -> "DeviceMemoryError":
        """Libraries that retry with a smaller batch look for torch's first words."""
        return cls(f"{device.type.upper()} out of memory. {cause}")


def free_host_bytes() -> int:
    """The bytes that this process can still take without swapping or being killed."""
    free = psutil.virtual_memory().available
    for folder, (limit_file, usage_file, prefix) in _own_cgroups():
        try:
            limit = int((folder / limit_file).read_text())
            used = int((folder / usage_file).read_text())
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            cached = sum(int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
        except own(OSError, ValueError):  # No such controller, or the limit is "max".
            continue
        free = min(free, max(limit - used + cached, 0))
    return free


def can_spare(nbytes: int) -> bool:
    """Whether keeping this much between calls is unlikely to make another allocation fail."""
    if sys.platform != "win32":
        import resource

        limits = (
            resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
        )
        if any(limit != resource.RLIM_INFINITY for limit in limits):
            return False
    return nbytes < _ALWAYS_SPARE_BYTES or _SPARE_FACTOR * nbytes < free_host_bytes()


@functools.cache
def _own_cgroups() -> list[tuple[Path, tuple[str, str, str]]]:
    """The memory cgroup of this process and its ancestors, each with its file names."""
    try:
        lines = _OWN_GROUPS.read_text().splitlines()
    except own(OSError):
        return []
    groups = []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers:
            root, files = _CGROUP_ROOT, _VERSION_2
        elif "memory" in controllers.split(","):
            root, files = _CGROUP_ROOT / "memory", _VERSION_1
        else:
            continue
        nested = Path(name.lstrip("/"))
        groups += [(root / folder, files) for folder in (nested, *nested.parents)]
    return [(folder, files) for folder, files in groups if (folder / files[0]).exists()]


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    )
