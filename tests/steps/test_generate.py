"""`generate` of transformers, on small models with random weights."""

import copy
import json
import re
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import autolayout
from autolayout.graph import growth
from autolayout.targets.cpu.kernels import toolchain
from autolayout.torch_api.cover import active
from benchmarks.cases.decoding import family
from tests.graph.forcing import forced, programs_run
from tests.marks import needs_compiler

hf = pytest.importorskip("transformers")

COUNT = 14
OPTIONS = {"min_new_tokens": COUNT, "max_new_tokens": COUNT, "pad_token_id": 0, "do_sample": False}
RETURNS = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def ran(shared_kernels, monkeypatch):
    monkeypatch.setattr(growth, "SHARED_FROM_BYTES", 0)
    with forced("in_place") as programs:
        yield programs


def padded(length=7):
    ids = torch.randint(3, 100, (2, length), generator=torch.Generator().manual_seed(length))
    ids[0, :2] = 0
    return {"inputs": ids, "attention_mask": (ids > 0).long()}


def compare(model, ran, given, **options):
    """Returns the dispatched model."""
    fast, results = autolayout.dispatch(model), []
    for each in (model, fast):
        torch.manual_seed(1), ran.clear()
        made = each.generate(**given, **OPTIONS | RETURNS | options)
        results.append([made.sequences, made.logits, torch.get_rng_state()])
    assert_close(*results, rtol=1e-4, atol=1e-5)
    assert len(ran) >= COUNT
    return fast


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "phi", "mixtral"])
def test_families(name, ran):
    compare(family(name, 32, 2), ran, padded())


def test_a_hint_in_the_log_breaks_no_graph(ran):
    compare(family("lfm2", 32, 2), ran, padded())


class Tokens(list):
    put, end = list.append, lambda self: None


def test_sampling_beams_streamers_and_rules(ran):
    model = family("llama", 32, 1)
    compare(model, ran, padded(), do_sample=True, top_k=20, repetition_penalty=1.3)
    kinds = "".join(type(x).__name__ for x in ran[-1].program.operations)
    assert re.fullmatch("(Library)*(Row|(Launch)+)", kinds) or not toolchain.works()
    fast, streams = compare(model, ran, padded(), num_beams=3), []
    for each in (fast, model):
        streams.append(Tokens())
        rules = {"stopping_criteria": [lambda ids, *_, **__: torch.tensor([ids.shape[1] > 11] * 2)]}
        each.generate(**padded(), **OPTIONS, **rules, streamer=streams[-1])
    assert len(streams[0]) == 6 and all(map(torch.equal, *streams))


def test_the_operators_between_steps_are_tuned_from_the_second_call_on(ran):
    def noting(ids, scores):
        covers.append(active() is not None)
        return scores

    class Fresh(hf.LlamaForCausalLM):
        pass

    fast, covers = autolayout.dispatch(Fresh(family("llama", 32, 1).config).eval()), []
    first, second = (
        fast.generate(**padded(), **OPTIONS, logits_processor=[noting]) for _ in range(2)
    )
    assert covers == [False] * COUNT + [True] * COUNT and active() is None
    assert torch.equal(first, second)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_caches(name, cache, ran):
    compare(family(name, 32, 1), ran, padded(), cache_implementation=cache)


def test_a_cache_may_be_cropped_and_continued_twice(ran):
    model, results = family("llama", 32, 1), []
    for each in (autolayout.dispatch(model), model):
        ids = each.generate(**padded(), **OPTIONS, past_key_values=(cache := hf.DynamicCache()))
        kept, twin = cache.layers[0].keys, copy.deepcopy(cache)
        assert kept.is_contiguous()
        cache.crop(-3)
        with torch.no_grad():
            logits = [
                each(ids[:, [at]], past_key_values=x).logits for at in (4, 5) for x in (cache, twin)
            ]
        results.append([kept, logits, cache.layers[0].values])
    assert_close(*results, rtol=1e-4, atol=1e-5)


def test_an_encoder_and_a_decoder(ran):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    config = hf.T5Config(vocab_size=100, decoder_start_token_id=0, **sizes)
    compare(hf.T5ForConditionalGeneration(config).eval(), ran, padded(), num_beams=2)


@needs_compiler
def test_bfloat16_is_as_close_to_float32_as_the_plain_model(shared_kernels, monkeypatch):
    """With plans from a real search, and the same tokens for each model."""

    @torch.no_grad()
    def logits(model):
        cache, parts = hf.DynamicCache(), ids.split([20, *[1] * 8], 1)
        made = [model(x.contiguous(), past_key_values=cache).logits[:, -1] for x in parts]
        return torch.stack(made).float()

    model, ids = family("llama", 128, 2).bfloat16(), torch.randint(3, 100, (1, 28))
    with programs_run() as ran:
        ours = logits(autolayout.dispatch(model))
    plain, exact = logits(model), logits(copy.deepcopy(model).float())
    assert len(ran) >= 9 and (ours - exact).norm() <= (plain - exact).norm()


PROGRAM = """
import json, torch, autolayout
from autolayout.capture.capture import Capture
from benchmarks.cases.decoding import family
made, real = [], Capture._capture
Capture._capture = lambda *args: made.append(1) or real(*args)
model, ids = family("llama", 32, 1), torch.arange(3, 3 + {length})[None]
first, second = (x.generate(ids, max_new_tokens=9) for x in (autolayout.dispatch(model), model))
print(json.dumps([len(made), torch.equal(first, second)]))
"""


def test_all_lengths_share_two_captures_and_a_later_process_needs_none(
    quiet_children, shared_kernels
):
    for length, captures in ((5, 2), (19, 0)):
        command = [sys.executable, "-c", PROGRAM.format(length=length)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert json.loads(done.stdout) == [captures, True], done.stderr
