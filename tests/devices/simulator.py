"""A device "sim" that behaves like a GPU where that matters: little memory, and streams.

Work is queued, and runs only when something waits for it, so a missing wait gives wrong numbers.
Each operator can be made to pay for its first use, and a wait during a graph capture raises.
Freed memory is handed out again at once, as by CUDA's caching allocator. `torch.sim` has the part
of `torch.cuda` that autolayout uses, so the real `CudaTransfer` and `Cuda` run on it. Triton's
interpreter runs the kernels.

Installing it lasts for the whole process.
"""

import contextlib
import importlib
import re
import time
import types
import weakref
from collections import defaultdict, deque
from pathlib import Path

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import autolayout
from autolayout.hardware import devices
from autolayout.targets.cuda.transfers import CudaTransfer
from autolayout.targets.lookup import TARGETS
from tests.devices import interpreter

aten = torch.ops.aten


class Event:
    def __init__(self, enable_timing=False):
        self.stream, self.time = None, None

    def record(self, stream):
        self.stream = stream
        stream.put(lambda: setattr(self, "time", time.perf_counter()))
        return self

    def synchronize(self):
        while self.time is None:
            self.stream.work.popleft()()

    def elapsed_time(self, end):
        return (end.time - self.time) * 1000


class Stream:
    def __init__(self, device=None):
        self.work = deque()
        machine.streams.append(self)

    def put(self, work):
        self.work.append(work)
        if machine.prompt == ("computing" if self is machine.compute else "copies"):
            self.synchronize()

    def record_event(self):
        return Event().record(self)

    def wait_event(self, event):
        self.put(event.synchronize)

    def synchronize(self):
        while self.work:
            self.work.popleft()()


class Machine:
    def reset(self, capacity=1 << 30):
        self.capacity = capacity
        self.hidden = 0  # Bytes that are reported as free, and are not.
        self.prompt = None  # "copies" or "computing": these run as early as they may, not as late.
        self.capturing = False
        self.first_use_seconds = 0.0
        self.used = set()
        self.model = "Simulated 1"
        self.held = {}
        self.peak = self.refusals = 0
        self.freed = defaultdict(list)
        self.pinned = []
        self.log = []  # What ran, in order: "upload", "download" or "compute".
        self.streams = []
        self.compute = self.current = Stream()
        self.rng = torch.Generator().manual_seed(0).get_state()

    def allocated(self):
        return sum(self.held.values())

    def wait(self):
        """The host waits for the current stream."""
        if self.capturing:
            raise RuntimeError("sim: operation not permitted when the stream is capturing")
        self.current.synchronize()

    def pin(self, tensor):
        self.pinned.append(tensor)
        return tensor

    def is_pinned(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        return any(x.untyped_storage().data_ptr() == address for x in self.pinned)

    def synchronize(self, device=None):
        for stream in self.streams:
            stream.synchronize()
        self.streams = [self.compute, *self.streams[1:][-8:]]

    def queue(self, kind, work):
        def run():
            self.log.append(kind)
            with torch.no_grad(), torch._C._DisableTorchDispatch():
                work()

        self.current.put(run)


machine = Machine()


class _Block:
    """An allocation. It is free once no tensor has it, whatever is still queued."""

    def __init__(self, nbytes):
        if machine.allocated() + nbytes > machine.capacity - machine.hidden:
            machine.refusals += 1
            raise torch.OutOfMemoryError(f"sim: out of memory, tried to allocate {nbytes} bytes")
        held, pool, key = machine.held, machine.freed[nbytes], object()
        # All bits set is NaN in every floating-point dtype.
        with torch.inference_mode(False):
            memory = pool.pop() if pool else torch.full((nbytes,), 255, dtype=torch.uint8)
        self.memory, held[key] = memory, nbytes
        machine.peak = max(machine.peak, machine.allocated())
        weakref.finalize(self, lambda: (held.pop(key), pool.append(memory)))


class SimTensor(torch.Tensor):
    __slots__ = ("_block", "_values_on_host")
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, block):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device="sim:0",
        )
        tensor._values_on_host, tensor._block = values, block
        return tensor

    def __repr__(self):
        return f"sim {self.cpu()!r}"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


def _values(tree):
    return tree_map_only(SimTensor, lambda x: x._values_on_host, tree)


def _empty_strided(size, stride, dtype=None, **ignored):
    dtype = dtype or torch.get_default_dtype()
    reach = 0 if 0 in size else 1 + sum((n - 1) * s for n, s in zip(size, stride, strict=True))
    block = _Block(reach * dtype.itemsize)
    values = torch.empty(0, dtype=dtype).set_(block.memory.untyped_storage(), 0, size, stride)
    return SimTensor(values, block)


def _empty(size, dtype=None, memory_format=None, **ignored):
    layout = torch.empty(size, device="meta", memory_format=memory_format)
    return _empty_strided(size, layout.stride(), dtype)


def _arange(start, end, dtype=None, **ignored):
    values = torch.arange(start, end, dtype=dtype)
    made = _empty(values.shape, values.dtype)
    machine.queue("compute", lambda: made._values_on_host.copy_(values))
    return made


def _copy(target, source, non_blocking=False):
    to, read = _values((target, source))
    if isinstance(target, SimTensor) and isinstance(source, SimTensor):
        machine.queue("compute", lambda: to.copy_(read))
        return target
    host = target if target.is_cpu else source
    machine.queue("download" if target.is_cpu else "upload", lambda: to.copy_(read))
    if non_blocking and machine.is_pinned(host):
        assert to.is_contiguous() and read.is_contiguous() and to.dtype == read.dtype
    else:
        machine.wait()
    return target


@contextlib.contextmanager
def _device_generator():
    host = torch.get_rng_state()
    torch.set_rng_state(machine.rng)
    try:
        yield
    finally:
        machine.rng = torch.get_rng_state()
        torch.set_rng_state(host)


def _dispatch(operator, args, kwargs):
    if operator is aten.copy_.default:
        return _copy(*args, **kwargs)
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if operator not in (aten.index.Tensor,) and any(x.is_cpu and x.dim() for x in tensors):
        raise RuntimeError(f"{operator}: expected all tensors to be on the same device")
    plain, options = _values((args, kwargs))
    device = options.pop("device", None)

    def run():
        return operator(*plain, **options)

    if device is not None and device.type != "sim":
        machine.wait()
        return operator(*plain, **options, device=device)
    if operator is aten._unsafe_view.default:
        return SimTensor(run(), args[0]._block)
    if operator.is_view:
        views = tree_map_only(torch.Tensor, lambda x: SimTensor(x, args[0]._block), run())
        return return_and_correct_aliasing(operator, args, kwargs, views)
    if operator not in machine.used:
        machine.used.add(operator)
        time.sleep(machine.first_use_seconds)
    random = torch.Tag.nondeterministic_seeded in operator.tags
    written = operator._schema.is_mutable
    if written and not random and torch.Tag.inplace_view not in operator.tags:
        machine.queue("compute", run)
        return kwargs.get("out", args[0])
    gives_tensors = all("Tensor" in str(x.type) for x in operator._schema.returns)
    if not gives_tensors:
        machine.wait()
    elif random or written or operator is aten.index.Tensor:  # Its indices must be valid early.
        machine.current.synchronize()
    with _device_generator() if random else contextlib.nullcontext():
        early = run()  # If work is still queued, this tells the layout only.
    if written:
        return return_and_correct_aliasing(operator, args, kwargs, args[0])
    made = tree_map_only(
        torch.Tensor, lambda x: _empty_strided(x.shape, x.stride(), x.dtype), early
    )
    targets = tree_leaves(_values(made))

    def fill():
        for target, value in zip(targets, tree_leaves(early if random else run()), strict=True):
            if target is not None:
                target.copy_(value)

    if gives_tensors and "empty" not in operator.name():
        machine.queue("compute", fill)
    return made


@contextlib.contextmanager
def _on_stream(stream):
    before, machine.current = machine.current, stream
    try:
        yield
    finally:
        machine.current = before


def _module():
    return types.SimpleNamespace(
        Event=Event,
        Stream=Stream,
        stream=_on_stream,
        current_stream=lambda device=None: machine.current,
        device=lambda device: contextlib.nullcontext(),
        synchronize=machine.synchronize,
        is_current_stream_capturing=lambda: machine.capturing,
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        get_device_name=lambda device=None: machine.model,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed_all=lambda seed: setattr(
            machine, "rng", torch.Generator().manual_seed(seed + 1).get_state()
        ),
        get_rng_state=lambda device=None: machine.rng.clone(),
        set_rng_state=lambda state, device=None: setattr(machine, "rng", state.clone()),
        mem_get_info=lambda device: (machine.capacity - machine.allocated(), machine.capacity),
        get_per_process_memory_fraction=lambda device=None: 1.0,
        memory_allocated=lambda device=None: machine.allocated(),
        memory_reserved=lambda device=None: machine.allocated(),
        max_memory_allocated=lambda device=None: machine.peak,
        reset_peak_memory_stats=lambda device=None: setattr(machine, "peak", machine.allocated()),
    )


_libraries = []


def install():
    """Register the device with torch, and have autolayout treat it as it treats CUDA."""

    class SimTransfer(CudaTransfer):
        def pinned(self, nbytes):
            return machine.pin(torch.full((nbytes,), 255, dtype=torch.uint8))

        def is_pinned(self, tensor):
            return machine.is_pinned(tensor)

    class Sim(type(TARGETS["cuda"])):
        transfer = SimTransfer

        def start(self, device, run, blocks, args):
            values = _values(args)
            machine.queue("compute", lambda: interpreter.start(run, blocks, values))

    if interpreter.IS_ON:
        interpreter.install()
    globals()["__name__"] = "torch.sim"  # A driver is no part of a function's Python code.
    machine.reset()
    _setup_privateuseone_for_python_backend("sim", backend_module=_module())
    torch.autograd.set_multithreading_enabled(False)  # Else the process may abort at exit.
    library = torch.library.Library("aten", "IMPL")
    library.impl("empty.memory_format", _empty, "PrivateUse1")
    library.impl("empty_strided", _empty_strided, "PrivateUse1")
    library.impl("_copy_from", lambda source, to, flag=False: _copy(to, source), "PrivateUse1")
    library.impl("arange.start", _arange, "PrivateUse1")
    _libraries.append(library)
    devices.BACKENDS["sim"] = devices.Cuda
    TARGETS["sim"] = Sim()
    _count_as_plain()


class _PlainType:
    """`type`, except that a simulated tensor passes for an ordinary one."""

    def __call__(self, value):
        return torch.Tensor if type(value) is SimTensor else type(value)

    def __getitem__(self, item):
        return type[item]

    def __instancecheck__(self, value):
        return isinstance(value, type)

    def __subclasscheck__(self, kind):
        return issubclass(kind, type)


def _count_as_plain():
    """Autolayout leaves subclasses to torch, and a simulated tensor has to be one."""
    asks = re.compile(r"type\(\w+\) (is|in|not) .*(Tensor|PLAIN)")
    root = Path(autolayout.__file__).parent
    for path in root.rglob("*.py"):
        if asks.search(path.read_text()):
            name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            importlib.import_module(name).type = _PlainType()
