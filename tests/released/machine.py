"""Makes this process the made-up machine of the checked-in plans, from outside the library."""

import platform
from pathlib import Path

import torch

CPUINFO = "model name : Example CPU\ncpu family : 1\nmodel : 2\n"


def pretend():
    read_text, real_compile = Path.read_text, torch.compile

    def read(path, *args, **kwargs):
        return CPUINFO if path == Path("/proc/cpuinfo") else read_text(path, *args, **kwargs)

    def compile_without_inductor(function, options=None, **keywords):
        return real_compile(function, **{"backend": _backend} | keywords)

    Path.read_text = read
    platform.system = lambda: "Linux"
    torch.backends.cpu.get_cpu_capability = lambda: "DEFAULT"
    torch.__version__ = type(torch.__version__)("2.13.0")
    torch.set_num_threads(1)
    torch.compile = compile_without_inductor


def _backend(graph, inputs):
    def run(*args):
        with torch.profiler.record_function("compiled graph"):
            return graph(*args)

    return run
