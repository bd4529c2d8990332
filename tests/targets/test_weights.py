"""Copies of weights follow every write, and the weights are left as they are."""

import copy
import ctypes
import gc
import io

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import autolayout
from autolayout.targets import weights

X = torch.randn(24, 320, generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def packed_wins(prefer, shared_kernels):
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
    "two rows exchanged": lambda m: m.weight.data[:2].copy_(m.weight[:2].flip(0)),
    "all signs": lambda m: m.weight.data.neg_(),
    "the last element": lambda m: m.weight.data[-1, -1].add_(1),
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


@pytest.mark.parametrize("copies", ["watched", "trusted"])
def test_an_inference_tensor_is_verified(copies):
    with torch.inference_mode(), autolayout.configure(weight_copies=copies):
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
    watches = len(weights._records)
    del model, fast, weight, values
    gc.collect()
    assert len(weights._records) == watches - 1


def test_weights_in_a_mapped_checkpoint_stay_there(tmp_path):
    model = nn.Linear(320, 384)
    safetensors.torch.save_file(model.state_dict(), file := tmp_path / "model.safetensors")
    saved = file.read_bytes()
    model.load_state_dict(safetensors.torch.load_file(file), assign=True)
    fast, address = served(model), model.weight.data_ptr()
    assert kept(fast) == model.weight.nbytes and model.weight.data_ptr() == address
    model.weight.data.mul_(2)
    assert_follows(fast, model)
    assert file.read_bytes() == saved


def _by_pointer(model, folder):
    floats = (ctypes.c_float * model.weight.numel()).from_address(model.weight.data_ptr())
    return np.ctypeslib.as_array(floats)


def _by_file(model, folder):
    """Another map of the file, as another process would have."""
    model.weight.detach().numpy().tofile(folder / "weight")
    one, other = (np.memmap(folder / "weight", np.float32, "r+", shape=(384, 320)) for _ in "ab")
    model.weight = nn.Parameter(torch.from_numpy(one))
    return other


ALIASES = {
    "numpy": lambda model, _: model.weight.detach().numpy(),
    "dlpack": lambda model, _: np.from_dlpack(model.weight.detach()),
    "shared memory": lambda model, _: model.share_memory().weight.detach().numpy(),
    "pointer": _by_pointer,
    "file": _by_file,
}


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("strategy", ["packed", "onednn"])
def test_a_write_that_bypasses_torch_is_seen(alias, strategy, prefer, tmp_path):
    prefer(strategy)
    model = nn.Linear(320, 384)
    array = ALIASES[alias](model, tmp_path)
    with autolayout.configure(effort="normal" if strategy == "packed" else "quick"):
        fast = served(model)
        assert kept(fast) >= model.weight.nbytes
        array.reshape(-1)[777] = 5
        assert model.weight.flatten()[777] == 5
        assert_follows(fast, model)


def test_a_square_weight_that_is_set_to_its_transpose_gets_another_copy():
    model = nn.Linear(320, 320)
    fast = served(model)
    for _ in range(3):
        assert kept(fast)
        model.weight.data = model.weight.data.T
        assert_follows(fast, model)


@torch.no_grad()
def test_a_weight_can_be_freed_refilled_grown_and_saved():
    model = nn.Linear(320, 384).requires_grad_(False)
    fast, weight, values = served(model), model.weight, torch.randn(384, 320)
    assert kept(fast)
    weight.untyped_storage().resize_(0)
    weight.untyped_storage().resize_(values.nbytes)
    weight.copy_(values)
    assert_follows(fast, model)
    weight.resize_(400, 320)[384:] = 1
    torch.save(model.state_dict(), file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()))["weight"][:384], values)


def test_a_trusted_weight_is_copied_and_follows_torchs_counted_writes():
    model = nn.Linear(320, 384)
    with autolayout.configure(weight_copies="trusted"), torch.no_grad():
        fast = served(model)
        assert kept(fast) == model.weight.nbytes
        model.weight.mul_(2)
        assert_follows(fast, model)


def test_off_keeps_no_copy(monkeypatch):
    monkeypatch.setenv("AUTOLAYOUT_WEIGHT_COPIES", " Off ")
    autolayout.configure()
    model = nn.Linear(320, 384)
    assert kept(served(model)) == 0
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
