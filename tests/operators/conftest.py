import pytest

from autolayout.tuning.timing import Timing


@pytest.fixture(autouse=True)
def _(shared_kernels):
    pass


@pytest.fixture
def prefer(monkeypatch):
    """Makes a strategy win every race that it enters and whose check it passes."""

    def choose(strategy):
        real = Timing.run_seconds.fget

        def seconds(timing):
            return real(timing) * (1e-3 if timing.candidate.strategy == strategy else 1)

        monkeypatch.setattr(Timing, "run_seconds", property(seconds))
        monkeypatch.setattr(Timing, "beats", lambda a, b, _: a.seconds < b.seconds)
        monkeypatch.setattr(Timing, "fastest", Timing.seconds)
        monkeypatch.setattr(Timing, "typical", Timing.seconds)

    return choose
