import pytest

from autolayout.support.tables import forget_bindings
from autolayout.targets.cpu.kernels import compiler, toolchain
from autolayout.targets.folder import kernel_folder


@pytest.fixture
def afresh(monkeypatch):
    """A function that makes this process forget its kernels, as a new one would not have them."""

    def forget():
        for name in ("functions", "_built", "_failures"):
            monkeypatch.setattr(toolchain, name, {})
        monkeypatch.setattr(toolchain, "_in_folder", set())
        kernel_folder.cache_clear()
        forget_bindings()

    forget()
    return forget


@pytest.fixture
def builds(monkeypatch):
    """The text of each run of the compiler."""
    texts, build = [], compiler.build
    monkeypatch.setattr(
        compiler, "build", lambda *given: texts.extend(given[1].values()) or build(*given)
    )
    return texts


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kernels"
