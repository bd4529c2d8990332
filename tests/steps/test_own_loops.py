"""A user's own loop of generation, with each way of keeping a cache."""

import copy
import functools
import io
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import autolayout
from autolayout.capture.capture import Capture
from autolayout.functions.runtime import steps
from autolayout.graph import growth
from tests.graph.forcing import forced
from tests.marks import needs_compiler
from tests.test_interrupts import interrupted

LAYERS, HEADS, DEPTH = 2, 2, 16


class Cache:
    def __init__(self, window=None):
        self.keys, self.window = [None] * LAYERS, window

    def update(self, at, new):
        whole = new if self.keys[at] is None else torch.cat([self.keys[at], new], 2)
        self.keys[at] = whole[:, :, -self.window :] if self.window else whole
        return whole


class Decoder(nn.Module):
    """Its keys are its values too. Subclasses say where those are kept."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, HEADS * DEPTH), nn.Linear(HEADS * DEPTH, 50)
        self.layers = nn.ModuleList(nn.Linear(32, 64) for _ in range(LAYERS))
        self.eval()

    def logits(self, ids, update):
        x = self.table(ids)
        for at, layer in enumerate(self.layers):
            q, k = layer(x).unflatten(2, (2, HEADS, DEPTH)).permute(2, 0, 3, 1, 4)
            keys = update(at, k.contiguous())
            x = x + F.scaled_dot_product_attention(q, keys, keys).transpose(1, 2).flatten(2)
        return self.head(x[:, -1])

    def start(self):
        return Cache()

    def forward(self, ids, cache):
        return self.logits(ids, cache.update), cache


class Sliding(Decoder):
    def start(self):
        return Cache(window=9)


class InTuples(Decoder):
    def start(self):
        return None

    def forward(self, ids, past):
        made = []

        def update(at, new):
            made.append(new if past is None else torch.cat([past[at], new], 2))
            return made[-1]

        return self.logits(ids, update), tuple(made)


class InBuffer(Decoder):
    def start(self):
        self.register_buffer("keys", torch.zeros(LAYERS, 2, HEADS, 64, DEPTH))
        return 0

    def forward(self, ids, start):
        def update(at, new):
            self.keys[at, :, :, start:end] = new
            return self.keys[at, :, :, :end]

        end = start + ids.shape[1]
        return self.logits(ids, update), end


class InArgument(Decoder):
    def start(self):
        return [torch.zeros(2, HEADS, 64, DEPTH) for _ in range(LAYERS)], 0

    def forward(self, ids, state):
        def update(at, new):
            buffers[at][:, :, start:end] = new
            return buffers[at][:, :, :end]

        buffers, start = state
        end = start + ids.shape[1]
        return self.logits(ids, update), (buffers, end)


class InAttributes(Decoder):
    def start(self):
        self.keys, self.calls = [torch.zeros(2, HEADS, 2, DEPTH) for _ in range(LAYERS)], 0

    def forward(self, ids, _):
        def update(at, new):
            self.keys[at] = torch.cat([self.keys[at], new], 2)
            return self.keys[at]

        self.calls += 1
        return self.logits(ids, update), None


@pytest.fixture
def ran(shared_kernels, prefer, monkeypatch):
    prefer("graph")
    monkeypatch.setattr(growth, "SHARED_FROM_BYTES", 0)
    with torch.no_grad(), forced("in_place") as programs:
        yield programs


@pytest.fixture
def captures(monkeypatch):
    made, real = [], Capture._capture
    monkeypatch.setattr(Capture, "_capture", lambda *args: made.append(1) or real(*args))
    return made


def tokens(count, seed=0):
    return torch.randint(50, (2, count), generator=torch.Generator().manual_seed(seed))


def go_on(model, state, count, seed=0):
    found = []
    for ids in tokens(count, seed).split(1, 1):
        logits, state = model(ids.contiguous(), state)
        found.append(logits)
    return torch.stack(found), state


def generate(model, length=5, count=12):
    return go_on(model, model(tokens(length), model.start())[1], count)


def pair(kind=Decoder):
    """The dispatched model has run before."""
    torch.manual_seed(0)
    generate(fast := autolayout.dispatch(copy.deepcopy(model := kind())))
    return fast, model


@needs_compiler
@pytest.mark.parametrize("kind", [Decoder, Sliding, InTuples, InBuffer, InArgument, InAttributes])
def test_each_step_is_one_program_and_new_lengths_need_no_capture(kind, ran, captures):
    fast, model = pair(kind)
    generate(fast, 3, 30), generate(fast, 4, 2), generate(fast, 5, 2), captures.clear(), ran.clear()
    assert_close(generate(fast, 7, 40)[0], generate(model, 7, 40)[0])
    assert not captures and len(ran) >= 40 and not ran[-1].calls_torch


@pytest.mark.parametrize("kind", [Sliding, InTuples, InArgument])
def test_without_a_compiler(kind, ran):
    with forced("mkl", 0, False) as programs:
        fast, model = pair(kind)
        assert_close(generate(fast, 7, 20)[0], generate(model, 7, 20)[0])
    assert len(programs) >= 21


@pytest.mark.parametrize("kind", [Decoder, Sliding])
def test_a_step_does_not_copy_the_cache(kind, ran):
    fast, model = pair(kind)
    (_, cache), places = generate(fast), set()
    for seed in range(300):
        go_on(fast, cache, 1, seed)
        places.add(cache.keys[0].untyped_storage().data_ptr())
    want = generate(model)[1]
    for seed in range(300):
        go_on(model, want, 1, seed)
    assert len(places) <= 12
    assert_close(cache.keys, want.keys)


def kept(cache):
    return list(cache.keys)


def kept_and_changed(cache):
    old = list(cache.keys)
    return lambda: [old[0].zero_(), cache.keys[1].neg_(), old[1]]


def kept_view(cache):
    view = cache.keys[1][:, 0].detach()
    return lambda: view.add_(1)


def kept_array(cache):
    array = cache.keys[0].numpy()
    return lambda: torch.from_numpy(array).mul_(2)


def kept_storage(cache):
    storage = cache.keys[0].untyped_storage()
    return lambda: storage.fill_(0) and None


def cropped(cache):
    old, cache.keys = cache.keys, [x[:, :, :-3] for x in cache.keys]
    return old


def cropped_for_good(cache):
    cache.keys = [x[:, :, 1:-3].detach() for x in cache.keys]


def one_replaced(cache):
    cache.keys[1] = cache.keys[1] * 2


def reordered(cache):
    cache.keys = [x.index_select(0, torch.tensor([1, 1])) for x in cache.keys]


def written(cache):
    cache.keys[0].data[:, :, 2] = 1


def copied(cache):
    cache.keys, old = copy.deepcopy(cache.keys), cache.keys
    return old


def saved(cache):
    torch.save(cache.keys, file := io.BytesIO())
    cache.keys = torch.load(io.BytesIO(file.getvalue()))


def test_whatever_is_done_with_a_cache_between_steps(ran):
    fast, model = pair()
    for meddle in (
        *(kept, kept_and_changed, kept_view, kept_array, kept_storage, cropped, cropped_for_good),
        *(one_replaced, reordered, written, copied, saved),
    ):
        results = []
        for each in (fast, model):
            _, cache = generate(each)
            held, (first, _) = meddle(cache), go_on(each, cache, 1, 1)
            held = held() if callable(held) else held
            results.append([first, go_on(each, cache, 4, 2)[0], held, cache.keys])
        assert_close(*results, msg=lambda text, meddle=meddle: f"{meddle.__name__}: {text}")


def test_threads_may_continue_one_prefix_at_once(ran, request):
    def branch(each, prefix, seed):
        cache = Cache()
        cache.keys = list(prefix.keys)
        with torch.no_grad():
            return go_on(each, cache, 20, seed)[0]

    (fast, model), found = pair(), {}
    (_, ours), (_, plain) = generate(fast), generate(model)
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    threads = [
        threading.Thread(target=lambda x=seed: found.update({x: branch(fast, ours, x)}))
        for seed in range(4)
    ]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_close(found, {seed: branch(model, plain, seed) for seed in range(4)})
    assert_close(ours.keys, plain.keys)


def test_room_holds_no_stale_memory(ran):
    fast, _ = pair()
    [torch.full((size,), torch.nan) for size in range(1000, 9000, 64)]
    keys = generate(fast)[1].keys[0]
    whole = torch.empty(0).set_(keys.untyped_storage())
    assert whole.count_nonzero() == keys.numel() < len(whole)


def test_an_error_has_the_effects_up_to_it(ran):
    fast, model = pair(InAttributes)
    for each in (fast, model):
        generate(each, 5, 20)
        with pytest.raises(IndexError):
            each(torch.full((2, 1), 50), None)
    assert fast.calls == model.calls == 22
    assert_close(fast.keys, model.keys)


class Counting(InAttributes):
    """It has effects of both kinds before it looks at the tokens."""

    def start(self):
        super().start(), self.register_buffer("total", torch.zeros(3))

    def forward(self, ids, _):
        self.total.add_(1)
        self.last = self.total + 1
        return super().forward(ids, _)


class Drawing(InAttributes):
    def forward(self, ids, _):
        self.last = self.total = torch.rand(3) * 0 + self.calls
        return super().forward(ids, _)


@pytest.mark.parametrize("kind", [Counting, Drawing])
def test_an_error_after_a_write_or_a_draw_has_all_effects_up_to_it(kind, ran):
    fast, model = pair(kind)
    for each in (fast, model):
        generate(each, 5, 20)
        with pytest.raises(IndexError):
            each(torch.full((2, 1), 50), None)
    assert len(ran) > 20 and fast.calls == model.calls == 22
    assert_close([fast.total, fast.last], [model.total, model.last])


class Fading(Decoder):
    def forward(self, ids, cache):
        if cache.keys[0] is not None and cache.keys[0].shape[2] == 30:
            cache.keys[0].flatten().mul_(0.5), cache.keys[1].view(-1).neg_()
        return super().forward(ids, cache)


def test_a_rare_branch_finds_the_cache_contiguous(ran):
    fast, model = pair(Fading)
    for _ in range(2):
        (got, cache), (want, _) = generate(fast, 5, 45), generate(model, 5, 45)
        assert_close(got, want)
    assert not cache.keys[0].is_contiguous()


def test_an_interrupt_anywhere_leaves_a_whole_step_or_none(ran):
    (fast, model), ids, ends = pair(), tokens(1), set()
    before, after = generate(model)[1].keys, model(ids, generate(model)[1])[1].keys
    for point in (0, 0, *range(1, 5000)):
        old = (cache := generate(fast)[1]).keys[0]
        if type(interrupted(lambda: fast(ids, cache), point, KeyboardInterrupt)) is int and point:
            break
        ends.update([has_stepped := cache.keys[0] is not old] * bool(point))
        old.mul_(1 - has_stepped)
        assert_close(cache.keys, after if has_stepped else before)
    assert ends == {False, True}


class Printing(Decoder):
    def forward(self, ids, cache):
        print("step")
        return super().forward(ids, cache)


def test_a_step_with_a_break_runs_once_and_is_not_traced_again(ran, captures, capsys):
    fast, model = pair(Printing)
    assert capsys.readouterr().out.count("step") == 13 and len(captures) == 2
    assert_close(generate(fast, 7)[0], generate(model, 7)[0])
    assert "stands down" in autolayout.explain(fast, tokens(1), generate(fast)[1]).reason
    type(fast).forward._autolayout.dispatched.callee.captures.clear()
    type(fast).forward._autolayout.dispatched.bindings.clear()
    generate(fast)
    assert len(captures) == 2


def test_a_step_is_captured_once_the_cause_of_its_break_is_gone(ran, monkeypatch):
    monkeypatch.setattr(steps, "_LOOK_AGAIN_SECONDS", 0)
    fast = autolayout.dispatch(model := Sliding())
    hook = model.layers[1].register_forward_hook(lambda *given: print(end=""))
    reason = autolayout.explain(fast, tokens(1), generate(fast)[1]).reason
    assert not ran and "its graph breaks (" in reason and " at <lambda>:" in reason
    hook.remove()
    generate(fast)
    assert len(ran) >= 13


def test_state_that_no_capture_fits_twice_ends_the_captures(ran, captures):
    fast, seen = autolayout.dispatch(model := Decoder()), []
    model.head.register_forward_hook(lambda *given: seen.append(given[2]))
    assert_close(generate(fast)[0], torch.stack(seen[1:]))
    assert len(captures) <= 4


def test_with_gradients_a_step_runs_as_it_is(ran):
    fast, model = pair()
    with torch.enable_grad():
        for each in (fast, model):
            generate(each, 3, 2)[0].sum().backward()
    assert_close(fast.head.weight.grad, model.head.weight.grad)


def test_explain_shows_the_layers_of_a_step(ran):
    fast, _ = pair()
    report = autolayout.explain(fast, tokens(1), generate(fast)[1])
    assert report.winner == "graph" and len(report.details["layers"]) == LAYERS + 1
