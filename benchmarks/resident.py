"""How much a process grows, by the kernel's own account. Linux only."""

from pathlib import Path

_SELF = Path("/proc/self")


def _status_bytes(field):
    lines = (_SELF / "status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))


def peak_bytes():
    return _status_bytes("VmHWM")


class Growth:
    """The peak of the resident set since this was made, over what it was then.

    Pages of mapped files count, and so do the buffers that BLAS and the allocator keep.
    """

    def __init__(self):
        (_SELF / "clear_refs").write_text("5")  # Resets the high-water mark.
        self._before = _status_bytes("VmRSS")

    def mebibytes(self):
        return (_status_bytes("VmHWM") - self._before) / 2**20
