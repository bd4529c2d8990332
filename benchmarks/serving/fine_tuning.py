"""A LoRA loop that alternates training and evaluation, in processes of its own."""

import tempfile
import time

import torch
from torch import nn

import autolayout
from benchmarks import harness, jobs
from benchmarks.cases.streams import STREAMS


class LowRank(nn.Module):
    def __init__(self, base, rank=8):
        super().__init__()
        self.base, self.dropout = base, nn.Dropout(0.05)
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(self.dropout(x)))


@torch.enable_grad()
def loop(is_dispatched):
    """Four times: ten steps of training, and twenty requests. Returns the seconds."""
    stream = STREAMS["sentiment"]
    model = stream.model().requires_grad_(False)
    for layer in model.inner.distilbert.transformer.layer:
        for name in ("q_lin", "v_lin"):
            setattr(layer.attention, name, LowRank(getattr(layer.attention, name)))
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-4)
    start = time.perf_counter()
    model = autolayout.dispatch(model) if is_dispatched else model
    for epoch in range(4):
        model.train()
        for request in stream.requests(epoch, 10):
            optimizer.zero_grad()
            model(*request).log_softmax(1)[:, 0].mean().neg().backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            for request in stream.requests(9, 20):
                model(*request)
    return time.perf_counter() - start


def run(names):
    with tempfile.TemporaryDirectory() as folder:
        first, eager, second = (jobs.run(loop, x, folder=folder) for x in (True, False, True))
    print(f"eager {eager:.1f} s, the first run {first:.1f} s, the second {second:.1f} s")
    harness.target("the second run, over eager's time", second / eager, at_most=1, unit="x")
    return {"eager": eager, "first": first, "second": second}
