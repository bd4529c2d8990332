"""Makes this process the made-up machine of the checked-in plans, from outside the library."""

import platform
from pathlib import Path

import torch

CPUINFO = "model name : Example CPU\ncpu family : 1\nmodel : 2\n"


def pretend():
    read_text = Path.read_text

    def read(path, *args, **kwargs):
        return CPUINFO if path == Path("/proc/cpuinfo") else read_text(path, *args, **kwargs)

    Path.read_text = read
    platform.system = lambda: "Linux"
    torch.backends.cpu.get_cpu_capability = lambda: "DEFAULT"
    torch.__version__ = type(torch.__version__)("2.13.0")
    torch.set_num_threads(1)
    from autolayout.functions.strategies import inductor

    inductor.backend = _backend


def _backend(graph, inputs):
    def run(*args):
        with torch.profiler.record_function("compiled graph"):
            return graph(*args)

    return run
