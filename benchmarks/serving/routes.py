"""Libraries that call a model their own way, beside dispatching the model inside them."""

import random
import statistics
import tempfile

import autolayout
from benchmarks import harness, jobs
from benchmarks.cases.models import MINILM

_TEXT = "the memory layout of a tensor is measured and kept for each machine that serves"


def _texts(seed, count):
    sizes = random.Random(seed)

    def text():
        return " ".join(sizes.choices(_TEXT.split(), k=4 + int(sizes.expovariate(1 / 20))))

    return [[text() for _ in range(sizes.choice((1, 1, 2, 4, 8)))] for _ in range(count)]


def _in_three_ways(load):
    """For an object of sentence-transformers: as it is, dispatched, and with its model so."""
    plain, outer, inner = load(), load(), load()
    inner[0].model = autolayout.dispatch(inner[0].model)
    return {"plain": plain, "outer": autolayout.dispatch(outer), "inner": inner}


def encode():
    from sentence_transformers import SentenceTransformer

    ways = _in_three_ways(lambda: SentenceTransformer(MINILM, device="cpu"))
    return {name: model.encode for name, model in ways.items()}


def predict():
    from sentence_transformers import CrossEncoder

    ways = _in_three_ways(lambda: CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu"))
    return {
        name: lambda texts, model=model: model.predict([("which layout?", x) for x in texts])
        for name, model in ways.items()
    }


def pipeline():
    """It holds a dispatched classifier, or a classifier whose encoder is dispatched."""
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    ways = {"plain": load(name), "outer": autolayout.dispatch(load(name)), "inner": load(name)}
    ways["inner"].distilbert = autolayout.dispatch(ways["inner"].distilbert)
    return {
        key: transformers.pipeline("text-classification", model, tokenizer=name, device="cpu")
        for key, model in ways.items()
    }


ROUTES = {route.__name__: route for route in (encode, predict, pipeline)}


def gains(name):
    """After 40 requests, the speed over the plain object on 60 more, by the median request."""
    ways = ROUTES[name]()
    for texts in _texts(0, 40):
        ways["outer"](texts), ways["inner"](texts)
    rows = [
        {key: harness.once(lambda: serve(texts)) for key, serve in ways.items()}  # noqa: B023
        for texts in _texts(1, 60)
    ]
    return {key: statistics.median(x["plain"] / x[key] for x in rows) for key in ("outer", "inner")}


def run(names):
    rows = {}
    for name in names or ROUTES:
        with tempfile.TemporaryDirectory() as folder:
            row = rows[name] = jobs.run(gains, name, folder=folder)
        print(f"{name}: {row['outer']:.2f}x, and {row['inner']:.2f}x with the inner model")
        share = 100 * row["outer"] / row["inner"]
        harness.target(f"{name}, of the inner model's gain", share, at_least=90, unit="%")
    return rows
