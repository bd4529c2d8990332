"""What the parts of the GPU check share: choosing cases, timing on the device, and saving."""

import time
import traceback
from dataclasses import dataclass

import torch

from benchmarks import harness


@dataclass
class Bench:
    part: str
    device: torch.device
    output: str
    deadline: float
    filter: str
    small: bool  # On the simulator: tiny cases, whose times mean nothing.
    failed: bool = False

    @property
    def cuda(self):
        return torch.get_device_module(self.device)

    def measure(self, cases, measure):
        """The row of each case, by `measure(case)`. One that fails costs only its own."""
        rows = []
        for name, case in cases.items():
            if not any(part in name for part in self.filter.split(",")):
                continue
            row = {"part": self.part, "name": name}
            if time.monotonic() > self.deadline:
                row["error"] = "no time was left"
            else:
                try:
                    row |= measure(case)
                    rows.append(row)
                except Exception:
                    row["error"] = traceback.format_exc()
            self.failed |= "error" in row
            print(f"{name[:40]:40} {row.pop('line', None) or row['error']}", flush=True)
            harness.append(self.output, row)
        return rows

    def seconds(self, calls, seconds):
        """The median time of each call, interleaved. Short ones are queued back to back."""
        if self.small:
            return harness.interleaved(calls, 0, min_rounds=1, wait=self.wait)
        return harness.interleaved(calls, seconds, wait=self.wait)

    def wait(self):
        self.cuda.synchronize(self.device)


def require_close(ours, theirs, tolerance=None):
    """By default the largest difference may be half the digits of the largest element."""
    error = ((ours - theirs).abs().max() / theirs.abs().max()).item()
    if not error < (tolerance or torch.finfo(theirs.dtype).eps ** 0.5):
        raise AssertionError(f"the result is off by {error:.2g} of its largest element")
