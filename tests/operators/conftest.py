import pytest


@pytest.fixture(autouse=True)
def shared_kernels(cache_dir, tmp_path_factory, monkeypatch):
    """These tests are about what kernels compute, so they need not each write them anew."""
    monkeypatch.setenv("AUTOLAYOUT_KERNELS", str(tmp_path_factory.getbasetemp() / "kernels"))
