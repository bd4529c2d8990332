"""The user's own implementations, and what the check lets through."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import autolayout
from autolayout import dispatch, explain
from autolayout.engine.tuning.race import Race


def plain(x):
    return x.square().sum(1)


def by_norm(x):
    return x.norm(dim=1).square().contiguous()


def row(report, name):
    return next(row for row in report.rows() if row["candidate"].startswith(name))


def test_an_implementation_wins_under_its_own_name(image):
    fast, x = dispatch(plain, strategies=[by_norm]), image()
    assert_close(fast(x), plain(x), check_stride=True)
    assert torch.equal(fast(x), by_norm(x))
    assert explain(dispatch(plain, strategies=[by_norm]), x).winner == "by_norm"


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (lambda x: plain(x) * 1.001, "values differ"),
        (lambda x: plain(x).double(), "dtype"),
        (lambda x: [plain(x)], "structure"),
        (lambda x: x.square_().sum(1), "writes to an argument"),
        (lambda x: plain(x) + 0 * torch.rand(1), "random"),
        (lambda x: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_implementation_is_rejected_with_its_reason(other, reason, image):
    x = image()
    before, state = x.clone(), torch.get_rng_state()
    report = explain(dispatch(plain, strategies=[other]), x)
    assert report.winner == "native" and reason in row(report, "<lambda>")["reason"]
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), state)


def test_a_wrong_gradient_is_rejected(image):
    fast = dispatch(plain, strategies=[lambda x: (x * x.detach()).sum(1)])
    assert "gradient" in row(explain(fast, image().requires_grad_()), "<lambda>")["reason"]


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_constant_inputs_are_checked_on_noise(value):
    fast = dispatch(plain, strategies=[lambda x: x.sum(1)])
    assert "on noise" in row(explain(fast, torch.full((8, 8), value)), "<lambda>")["reason"]


@pytest.mark.parametrize("size", [8, 1024])
def test_a_function_of_the_strides_keeps_the_plain_call(size, layout_strategy):
    fast = dispatch(lambda x: x * x.stride(3), strategies=[layout_strategy])
    x = torch.randn(2, 3, 64, size).mT
    assert_close(fast(x), x * size)
    assert explain(fast, x).winner == "native"


def test_rounding_is_accepted():
    x, layer = torch.randn(2, 226, 1024).transpose(0, 1), torch.nn.Linear(1024, 64)
    assert explain(dispatch(layer, strategies=["contiguous"]), x).winner == "contiguous"


def test_group_norm_and_a_transposing_copy_keep_their_strides(forced):
    x = torch.randn(4, 32, 24, 24).contiguous(memory_format=torch.channels_last)
    assert forced(F.group_norm)(x, 8).stride() == F.group_norm(x, 8).stride()
    assert forced(lambda x: x.t().contiguous().t())(torch.randn(64, 32)).stride() == (1, 64)


def test_a_copy_that_would_inflate_is_skipped():
    a, b = torch.randn(256, 1, 64), torch.randn(64, 64).expand(256, 64, 64)
    with autolayout.configure(effort="quick"):
        report = explain(dispatch(torch.bmm), a, b)
    assert "inflate" in row(report, "contiguous")["reason"]


def test_the_report_gives_time_memory_and_copies(image):
    x = image()
    report = explain(dispatch(plain, strategies=["channels_last"]), x)
    native, copied = row(report, "native"), row(report, "channels_last")
    assert native["seconds"] > 0 and native["copied_bytes"] == 0
    assert native["peak_bytes"] >= x.nbytes
    assert copied["copied_bytes"] >= x.nbytes and copied["peak_bytes"] >= 2 * x.nbytes


def test_calls_copies_and_tuning_show_in_the_profiler(image):
    fast = dispatch(plain, strategies=["channels_last"])
    with torch.profiler.profile() as profile:
        fast(image())
        fast(image())
    names = [event.name for event in profile.events()]
    assert names.count("autolayout::call plain") == 2 and names.count("autolayout::tune") == 1
    assert "autolayout::copy" in names


def test_decisions_and_copies_are_logged(caplog, image):
    with caplog.at_level("DEBUG", "autolayout"):
        dispatch(plain, strategies=["channels_last"])(image())
    assert "plain: channels_last, tuned" in caplog.text
    assert "copying x: 960 bytes" in caplog.text


@pytest.mark.parametrize(
    ("heats", "final", "winner"),
    [
        (0.8, 0.8, "timed"),
        (0.8, 1.0, "native"),
        (1.2, 1.2, "native"),
        (0.3, 0.3, "timed"),
        (0.3, 1.0, "native"),
        (0.01, 1.0, "native"),
        (1.5, 0.5, "timed"),
    ],
)
def test_a_lead_must_show_again(heats, final, winner, monkeypatch, image):
    """The clock moves by one second per plain call, and as given for the other candidate."""
    runs, times, run_final = [], [heats], Race.run_final

    def seconds(self, run):
        runs.clear()
        run()
        return times[-1] if runs else 1.0

    monkeypatch.setattr(Race, "run_final", lambda *given: (times.append(final), run_final(*given)))

    def timed(x):
        runs.append(1)
        return plain(x)

    monkeypatch.setattr(autolayout.hardware.devices.Backend, "seconds", seconds)
    report = explain(dispatch(plain, strategies=["native", timed]), image())
    assert report.winner == winner
    assert [row["candidate"] for row in report.rows() if row["status"] == "won"] == [winner]


DELICATE = {
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "group_norm": lambda x: F.group_norm(x, 4),
    "max_pool3d": lambda x: F.max_pool3d(x.unflatten(2, (2, -1)), 2, return_indices=True),
    "upsample_nearest": lambda x: F.interpolate(x, scale_factor=1.7),
}


@pytest.mark.parametrize("name", DELICATE)
def test_copies_stay_away_from_kernels_that_differ_by_more_than_rounding(name):
    fast, x = dispatch(DELICATE[name], strategies=["channels_last"]), torch.randn(8, 16, 32, 32)
    assert name in row(explain(fast, x), "channels_last")["reason"]
    assert_close(fast(x + 100), DELICATE[name](x + 100), rtol=0, atol=0)
