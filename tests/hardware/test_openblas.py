import sys

import numpy as np
import pytest

import autolayout
from autolayout.contraction import api
from autolayout.hardware import openblas


def timeouts():
    return [variable.value for variable, _ in openblas._timeouts(len(sys.modules))]


@pytest.mark.skipif(not timeouts(), reason="NumPy has no OpenBLAS with threads of its own")
def test_idle_threads_sleep_during_our_call_and_spin_as_before_after_it(monkeypatch):
    x, usual, seen = np.random.default_rng(0).random((300, 300)), timeouts(), []
    product = x @ x

    def contract(*_):
        seen.append((timeouts(), np.array_equal(x @ x, product)))
        raise KeyboardInterrupt

    monkeypatch.setattr(api, "contract", contract)
    with pytest.raises(KeyboardInterrupt):
        autolayout.numpy.einsum("ij,jk->ik", x, x)
    assert seen == [([16] * len(usual), True)] and min(usual) > 16 and timeouts() == usual


def test_a_file_that_is_no_such_library_has_no_timeout(tmp_path):
    (tmp_path / "libopenblas.so").write_text("text")
    for path in (tmp_path / "libopenblas.so", tmp_path / "missing", sys.executable):
        assert openblas._timeout_in(str(path)) is None
