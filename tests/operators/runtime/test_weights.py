"""Copies of weights follow every write through torch."""

import copy
import gc
import io

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import autolayout
from autolayout.operators.runtime import weights
from autolayout.torch_dispatcher import is_marked
from tests.operators.forcing import each_candidate

X = torch.randn(24, 320, generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def packed_wins(prefer):
    prefer("packed")


def served(model):
    return autolayout.dispatch(model, strategies=["operators"])


@torch.no_grad()
def assert_follows(fast, model, x=X):
    torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def kept(fast):
    return autolayout.explain(fast, X).details["kept_bytes"]


def _step(model, **options):
    model.weight.grad = torch.ones_like(model.weight)
    torch.optim.Adam([model.weight], lr=0.5, **options).step()


def _through_numpy(model):
    model.weight.detach().numpy()[3] = 7


def _swap(model):
    torch.utils.swap_tensors(model.weight, nn.Parameter(torch.randn_like(model.weight)))


WRITES = {
    "in place": lambda m: m.weight.mul_(2),
    "data.mul_": lambda m: m.weight.data.mul_(2),
    "data[i]": lambda m: m.weight.data.__setitem__(3, 5.0),
    "copy_": lambda m: m.weight.copy_(torch.randn_like(m.weight)),
    "data = x": lambda m: setattr(m.weight, "data", torch.randn_like(m.weight)),
    "a view": lambda m: m.weight.T[5].add_(1),
    "out=": lambda m: torch.neg(m.weight, out=m.weight.data),
    "numpy": _through_numpy,
    "share_memory_": lambda m: m.share_memory().weight.data.add_(1),
    "resize_": lambda m: m.weight.data.resize_(100, 320).fill_(1),
    "set_": lambda m: m.weight.set_(torch.randn_like(m.weight)),
    "the storage": lambda m: m.weight.untyped_storage().fill_(0),
    "load_state_dict": lambda m: m.load_state_dict(nn.Linear(320, 384).state_dict()),
    "assign": lambda m: m.load_state_dict(nn.Linear(320, 384).state_dict(), assign=True),
    "an optimiser": _step,
    "a fused optimiser": lambda m: _step(m, fused=True),
    "a foreach optimiser": lambda m: _step(m, foreach=True),
    "a LoRA merge": lambda m: m.weight.data.addmm_(torch.randn(384, 4), torch.randn(4, 320)),
    "to and back": lambda m: m.to(torch.bfloat16).to(torch.float32),
    "swap_tensors": _swap,
    "init": lambda m: nn.init.normal_(m.weight),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_drops_the_copy(write):
    model = nn.Linear(320, 384)
    fast = served(model)
    assert kept(fast) == model.weight.nbytes
    with torch.no_grad():
        before = model(X)
        WRITES[write](model)
        assert not torch.allclose(model(X), before, rtol=1e-4, atol=1e-4)
    for _ in range(2):
        assert_follows(fast, model)


def test_an_inference_tensor_is_watched():
    with torch.inference_mode():
        model = nn.Linear(320, 384)
        fast = served(model)
        assert kept(fast)
        model.weight.mul_(3)
        assert_follows(fast, model)


def test_tied_weights_and_two_owners_all_see_a_write():
    first, second = nn.Linear(320, 320), nn.Linear(320, 320)
    second.weight = nn.Parameter(first.weight.data.T)
    pairs = [(served(model), model) for model in (first, second, first)]
    for _ in range(2):
        for pair in pairs * 3:
            assert_follows(*pair)
        assert kept(pairs[0][0]) == 2 * first.weight.nbytes
        first.weight.data.add_(1)


def test_the_parameter_is_left_as_it_is_and_its_copy_goes_with_it():
    model = nn.Linear(320, 384)
    weight, values, address = model.weight, model.weight.clone(), model.weight.data_ptr()
    fast = served(model)
    assert kept(fast)
    assert model.weight is weight and torch.equal(weight, values) and weight.stride() == (320, 1)
    torch.save(model.state_dict(), io.BytesIO())
    assert_follows(copy.deepcopy(fast), model)
    assert weight.data_ptr() == address and weight._version == 1
    gc.collect()
    watches = len(weights._watches)
    del model, fast, weight, values
    gc.collect()
    assert len(weights._watches) == watches - 1


@pytest.mark.skipif(
    not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="this torch cannot move a storage"
)
def test_weights_in_a_mapped_checkpoint_are_copied_and_watched(tmp_path):
    model = nn.Linear(320, 384)
    safetensors.torch.save_file(model.state_dict(), file := tmp_path / "model.safetensors")
    saved = file.read_bytes()
    model.load_state_dict(safetensors.torch.load_file(file), assign=True)
    fast = served(model)
    assert kept(fast) >= model.weight.nbytes
    model.weight.data.mul_(2)
    assert_follows(fast, model)
    assert file.read_bytes() == saved


def _on_numpy():
    model, array = nn.Linear(320, 384), np.ones((384, 320), np.float32)
    model.weight = nn.Parameter(torch.from_numpy(array))
    return model, array


def test_a_weight_that_numpy_can_write_is_passed_over_and_named():
    model, array = _on_numpy()
    with torch.no_grad():
        details = autolayout.explain(fast := served(model), X).details
    assert details["kept_bytes"] == 0
    assert details["weights passed over"] == ["weight: NumPy or other code may write to its memory"]
    array[2] = 5
    assert_follows(fast, model)


def test_a_trusted_weight_is_copied_and_follows_torchs_counted_writes():
    model, _ = _on_numpy()
    with autolayout.configure(weight_copies="trusted"), torch.no_grad():
        fast = served(model)
        assert kept(fast) == model.weight.nbytes
        model.weight.mul_(2)
        assert_follows(fast, model)


def test_off_neither_copies_nor_marks(monkeypatch):
    monkeypatch.setenv("AUTOLAYOUT_WEIGHT_COPIES", " Off ")
    autolayout.configure()
    model = nn.Linear(320, 384)
    assert kept(served(model)) == 0 and not is_marked(model.weight)
    with pytest.raises(ValueError, match="weight_copies 'some'; valid: 'watched'"):
        autolayout.configure(weight_copies="some")


def test_weights_in_training_or_that_keep_changing_are_not_packed():
    model = nn.Linear(320, 384)
    fast = served(model)
    fast(X).sum().backward()
    assert weights.kept_bytes(model.weight) == 0
    for _ in range(8):
        assert_follows(fast, model)
        model.weight.data.add_(0.01)
    assert kept(fast) == 0
    for _ in range(12):
        assert_follows(fast, model)
    assert kept(fast) == model.weight.nbytes


def test_copies_count_against_the_memory_limit():
    gc.collect()
    model = nn.Sequential(*(nn.Linear(320, 320) for _ in range(24)))
    fast = autolayout.dispatch(model, strategies=["operators"], memory_limit="9MiB")
    assert 0 < kept(fast) <= 4 << 20
    assert_follows(fast, model)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(48, 64), (9, 48)),
        (lambda: nn.Conv2d(16, 32, 1), (1, 16, 12, 12)),
        (lambda: nn.Conv2d(32, 32, 3), (1, 32, 12, 12)),
        (lambda: nn.Conv2d(16, 16, 3, groups=16), (1, 16, 12, 12)),
    ],
)
@torch.no_grad()
def test_no_candidate_counts_as_a_write_to_the_weight_that_it_packs(layer, shape):
    x, copied = torch.randn(shape), 0

    def run():
        model = layer()
        model(x)
        return model.weight

    for weight, forcing in each_candidate(run):
        if weights.kept_bytes(weight):
            copied += 1
            assert is_marked(weight), forcing.ran
    assert copied
