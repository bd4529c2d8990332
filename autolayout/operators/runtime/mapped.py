"""Whether memory is a private mapping of a checkpoint, as weights from `from_pretrained` are."""

import sys

from autolayout.interrupts import suppress

_ZIP = b"PK\x03\x04"  # What `torch.save` writes. A safetensors file has a length, and then JSON.


def is_in_checkpoint(address: int) -> bool:
    """Other private mappings may be NumPy's, which could then write behind torch's back."""
    with suppress(OSError):
        if sys.platform == "linux" and (path := _private_file_at(address)):
            with open(path, "rb") as file:
                start = file.read(9)
            return (start.startswith(_ZIP) and not path.endswith(b".npz")) or start[8:] == b"{"
    return False


def _private_file_at(address: int) -> bytes | None:
    with open("/proc/self/maps", "rb") as lines:
        for line in lines:
            start, _, rest = line.partition(b"-")
            if int(start, 16) > address:
                break
            end, _, rest = rest.partition(b" ")
            if address < int(end, 16):
                fields = rest.rstrip(b"\n").split(None, 4)
                is_file = len(fields) == 5 and fields[4].startswith(b"/")
                return fields[4] if is_file and fields[0].endswith(b"p") else None
    return None
