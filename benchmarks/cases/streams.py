"""Models as they are served, each with a stream of requests whose sizes keep changing."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.cases import models
from benchmarks.cases.models import HiddenState


class Stream(NamedTuple):
    build: Callable[[], nn.Module]
    request: Callable[[random.Random], tuple]
    open_dims: tuple[int, ...]  # Of each argument, for an export.
    repeats: int = 1  # A short call gets so many times as many requests.

    def model(self):
        torch.manual_seed(0)
        return self.build().eval()

    def requests(self, seed, count):
        """Each seed gives other sizes."""
        torch.manual_seed(seed)
        sizes = random.Random(seed)
        return [self.request(sizes) for _ in range(count)]


class Masked(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids, mask):
        return self.inner(ids, attention_mask=mask)[0]


def texts(sizes):
    """A padded batch, mostly of one short text."""
    count = sizes.choice((1, 1, 1, 2, 3, 4, 8))
    lengths = torch.tensor([min(128, 4 + int(sizes.expovariate(1 / 20))) for _ in range(count)])
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    return models.tokens(*mask.shape) * mask, mask


def photo(sizes):
    return (torch.randn(1, 3, sizes.randint(150, 330), sizes.randint(150, 330)),)


def _policy():
    return nn.Sequential(
        nn.Linear(24, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 6)
    )


def _tabular():
    def block(inputs, outputs):
        return nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(0.1)

    return nn.Sequential(*block(40, 128), *block(128, 64), nn.Linear(64, 3), nn.Softmax(1))


def _digits():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3), nn.ReLU(), nn.MaxPool2d(2)

    return nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(800, 10))


class Entities(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20000, 100), nn.Linear(400, 9)
        self.lstm = nn.LSTM(100, 200, 2, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.head(self.lstm(self.embedding(ids))[0]).log_softmax(-1)


def _sentiment():
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return Masked(transformers.AutoModelForSequenceClassification.from_pretrained(name))


STREAMS = {
    "embedding_requests": Stream(lambda: Masked(models.pretrained(models.MINILM)), texts, (0, 1)),
    "photos_of_any_size": Stream(
        lambda: HiddenState(models.pretrained(models.RESNET50)), photo, (2, 3)
    ),
    "policy_network": Stream(_policy, lambda _: (torch.randn(1, 24),), (), 50),
    "recurrent_tagger": Stream(
        lambda: HiddenState(nn.GRU(64, 128, num_layers=2, batch_first=True)),
        lambda sizes: (torch.randn(1, sizes.randint(20, 200), 64),),
        (1,),
        4,
    ),
    "sentiment": Stream(_sentiment, texts, (0, 1)),
    "light_photos": Stream(lambda: HiddenState(models.mobilenet_v2()), photo, (2, 3)),
    "tabular_batches": Stream(
        _tabular, lambda sizes: (torch.randn(sizes.randint(1, 64), 40),), (0,), 50
    ),
    "digits": Stream(
        _digits, lambda sizes: (torch.rand(sizes.randint(1, 8), 1, 28, 28),), (0,), 20
    ),
    "named_entities": Stream(
        Entities,
        lambda sizes: (models.tokens(sizes.randint(1, 4), sizes.randint(5, 60)),),
        (0, 1),
        2,
    ),
    "speech_clips": Stream(
        lambda: HiddenState(models.OTHER_FAMILIES["wav2vec2"][0]()),
        lambda sizes: (torch.randn(1, sizes.randint(6000, 24000)),),
        (1,),
    ),
}


def _forecaster():
    """Dilated convolutions over a series of eight channels."""
    layers = [(nn.Conv1d(64, 64, 3, padding=2**n, dilation=2**n), nn.GELU()) for n in range(6)]
    return nn.Sequential(nn.Conv1d(8, 64, 1), *sum(layers, ()), nn.Conv1d(64, 1, 1))


def _encoder(name):
    return Stream(lambda: Masked(models.pretrained(name)), texts, (0, 1))


# These did not influence the design.
HELD_OUT = {
    "mpnet_embeddings": _encoder("sentence-transformers/all-mpnet-base-v2"),
    "roberta_features": _encoder("FacebookAI/roberta-base"),
    "dinov2_on_batches": Stream(
        lambda: HiddenState(models.pretrained("facebook/dinov2-small")),
        lambda sizes: (torch.randn(sizes.randint(1, 3), 3, 112, 112),),
        (0,),
    ),
    "forecasts": Stream(
        _forecaster,
        lambda sizes: (torch.randn(sizes.randint(1, 4), 8, sizes.randint(100, 1000)),),
        (0, 2),
        5,
    ),
}
