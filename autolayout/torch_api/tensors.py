"""What torch knows of a tensor's memory and writes, and of its autograd nodes."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from autolayout.support.interrupts import own
from autolayout.torch_api.lookup import find

IMPLEMENTATION = "_cdata"  # The address of the object in C++. Only `swap_tensors` changes it.
# Some gradients, such as that of `sgn`, are zeros with a shape and strides but no memory.
is_zero_without_memory = find("torch.Tensor._is_zerotensor")
# The number that this thread's next autograd node will get.
next_node_number: Callable[[], int] = find("torch._C._autograd._get_sequence_nr")
# Takes a shape, strides and a dtype. It needs half the time of `empty_strided`.
empty_on_host = find("torch._C._dynamo.guards._empty_strided_cpu")
# Takes a tensor, a shape, strides and a further offset. What it makes has the same storage, but is
# no view. Nothing checks its bounds.
reinterpreted = find("torch._C._dynamo.guards._reinterpret_tensor")
_storage_address = find("torch._C._storage_address")
_use_count = find("torch._C._storage_Use_Count")


def is_ordinary_tensor(value: Any) -> bool:
    """Whether a value is a tensor or a parameter with strides, and of no other subclass."""
    is_plain = type(value) in (Tensor, torch.nn.Parameter)
    return is_plain and value.layout is torch.strided and not value.is_nested


def is_batched_gradient(tensor: Tensor) -> bool:
    """Whether this is the stand-in, without memory, that `is_grads_batched` sends backward."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def storage_id(tensor: Tensor) -> int:
    """Equal for live tensors that share memory. One without a storage has an id of its own."""
    try:
        return _storage_address(tensor)
    except own(RuntimeError):
        return id(tensor)


def _address_from_storage(tensor: Tensor) -> int:
    return torch._C._data_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize  # type: ignore[attr-defined]


# Unlike `data_ptr`, this does not ask for writable memory, which would copy a lazy clone.
address_to_read: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _address_from_storage)


def write_count(tensor: Tensor) -> int:
    """Grows with each in-place write. Inference tensors keep no count, and give -1."""
    return -1 if tensor.is_inference() else tensor._version


def set_write_count(tensor: Tensor, count: int) -> None:
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def share_write_count(one: Tensor, other: Tensor) -> bool:
    """Whether a write to one counts for the other: so for views and `detach`, not for `data`."""
    if one.is_inference() or other.is_inference():
        return False
    before = other._version
    with torch.autograd._unsafe_preserve_version_counter(one):
        torch.autograd.graph.increment_version(one)
        return other._version != before


def tensors_on_storage(storage: torch.UntypedStorage) -> int:
    """A count that is higher by one for each tensor, in Python or not, that uses `storage`."""
    try:
        return _use_count(storage._cdata)
    except own(AttributeError, TypeError):  # Tuning is off, yet an import may ask.
        return 0


def holders_of(tensor: Tensor, nbytes: int = 0) -> int:
    """How many tensors and storage objects can reach its memory.

    It is 0 if that has fewer than `nbytes`, or may be NumPy's, a file's or another process's too.
    """
    storage = tensor.untyped_storage()
    if storage.nbytes() < nbytes or not storage.resizable():
        return 0
    return _use_count(storage._cdata) + sys.getrefcount(storage) - _own_references()


@functools.cache
def _own_references() -> int:
    """What `holders_of` counts beside the holders."""
    tensor = torch.empty(1, device="cpu")
    storage = tensor.untyped_storage()
    return _use_count(storage._cdata) + sys.getrefcount(storage) - 1


def weak_storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that autograd knows this one as a view of, if any."""
    return tensor._base


def negative_view(tensor: Tensor) -> Tensor:
    """The negated tensor in the same memory: its negative bit is flipped."""
    return torch._neg_view(tensor)


def tensor_guard(tensors: Sequence[Tensor], dims: Sequence[Any] = ()) -> Callable[..., bool]:
    """A fast test of whether other tensors are just like these, and all distinct.

    It compares the type, sizes, strides, dtype, device and `requires_grad`, and the dispatch keys,
    which tell the layout, lazy bits, names and inference mode. It does not keep the tensors.
    Given a nested tensor, it aborts the process.

    `dims` may have the sizes and the strides of each, with None for those that may be anything.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    sizes, strides = map(list, zip(*dims, strict=True)) if dims else (None, None)
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def dispatch_keys(tensor: Tensor) -> int:
    """Its own, as bits."""
    return torch._C._dispatch_keys(tensor).raw_repr()


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    """The live table of the hooks that `register_hook` put on a tensor."""
    return tensor._backward_hooks or {}


def node_number(node: Any) -> int:
    """Autograd nodes are numbered in the order in which they were made."""
    return node._sequence_nr()


def saved_by(node: Any) -> list[Tensor]:
    """The tensors that an autograd node saved, and whose versions it will check."""
    found = []
    kind: Any = type(node)
    for name in _saved_names(kind):
        saved = getattr(node, name)
        for entry in saved if isinstance(saved, tuple | list) else (saved,):
            if entry is not None and entry.unpack_hook is None and entry.data is not None:
                found.append(entry.data)
    return found


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))
