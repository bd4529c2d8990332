"""The two kinds of machine on which a candidate or a fusion may earn its place."""

import contextlib
from unittest import mock

import autolayout
from autolayout.targets.cpu.kernels import toolchain


@contextlib.contextmanager
def with_compiler():
    with autolayout.configure(effort="normal"):
        yield


@contextlib.contextmanager
def without_compiler():
    """Kernels that are already loaded count as missing, so weights get the slower checksum."""
    with autolayout.configure(effort="quick"), mock.patch.object(toolchain, "missing", list):
        yield


SETUPS = {"with a compiler": with_compiler, "without a compiler": without_compiler}


def is_chosen(options, *names):
    """Whether the option `--filter` has a part of one of the names."""
    return any(part in name for part in options.filter.split(",") for name in names)
