"""A stand-in for a machine with two GPUs, for `device="standin"`.

Its tensors compute on the CPU. As on a GPU, they refuse to mix with the CPU's tensors or to become
NumPy arrays, and draw from a generator of their own. `events` counts what would be slow on one.
Importing this registers the device for good, so a test must do that in a process of its own.
"""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
# "waits" for the device, "pins" of memory, and "opened N" for each tensor made on device N.
events = Counter()

_COPIES = aten._to_copy.default, aten.copy_.default
_INDEXING = aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default
# The host needs these operations' values, if only for the size of the result.
_READS = aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default


class Backend:
    """What `torch.cuda` is to CUDA."""

    def __init__(self):
        self.current, self.generators = 0, [torch.Generator(), torch.Generator()]

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return len(self.generators)

    def current_device(self):
        return self.current

    def set_device(self, index):
        self.current = index

    @contextmanager
    def device(self, index):
        before, self.current = self.current, self.current if index is None else index
        try:
            yield
        finally:
            self.current = before

    def manual_seed(self, seed):
        self.generators[self.current].manual_seed(seed)

    def manual_seed_all(self, seed):
        for generator in self.generators:
            generator.manual_seed(seed)

    def get_rng_state(self, device):
        return self.generators[_indexed(device).index].get_state()

    def set_rng_state(self, state, device):
        self.generators[_indexed(device).index].set_state(state)


def _indexed(device):
    return torch.device("standin", backend.current if device.index is None else device.index)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, device):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=device, **layout
        )
        self.values_ = values
        return self

    def __repr__(self):
        return f"OnDevice({self.values_}, {self.device})"

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copy = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, *args, **kwargs or {})


def _run(op, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}
    device = next((d for d in devices if d.type != "cpu"), None)
    if kwargs.get("device") is not None:
        device = None if kwargs["device"].type == "cpu" else _indexed(kwargs["device"])
        events[f"opened {device.index}" if device else "waits"] += 1
        kwargs |= {"device": torch.device("cpu"), "pin_memory": None}

    if op in _COPIES:
        source, target = args[0], device
        if op is aten.copy_.default:
            source, target = args[1], args[0].device
            events["waits"] += target.type == "cpu"
        is_queued = kwargs.get("non_blocking") or args[2:] == (True,)
        events["waits"] += source.is_cpu and not (is_queued and hasattr(source, "pinned"))
    elif op in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        events["waits"] += any(index.dtype == torch.bool or index.is_cpu for index in indices)
    elif len(devices) > 1:
        raise RuntimeError(f"{op} got tensors on several devices: {devices}.")
    events["waits"] += op in _READS

    wrappers = {id(getattr(tensor, "values_", tensor)): tensor for tensor in tensors}
    args, kwargs = tree_map(lambda x: x.values_ if isinstance(x, OnDevice) else x, (args, kwargs))
    with _drawing_on(device if torch.Tag.nondeterministic_seeded in op.tags else None):
        results = op(*args, **kwargs)

    def wrap(result):
        if not isinstance(result, torch.Tensor):
            return result
        if op._schema.is_mutable and id(result) in wrappers:
            return _reshaped(wrappers[id(result)])
        return OnDevice(result, device) if device else result

    return tree_map(wrap, results)


def _reshaped(tensor):
    """After an operation in place, which may have changed the shape of its values."""
    values = getattr(tensor, "values_", tensor)
    if (values.shape, values.stride()) != (tensor.shape, tensor.stride()):
        tensor.data = OnDevice(values, tensor.device)
    return tensor


@contextmanager
def _drawing_on(device):
    if device is None:
        yield
        return
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(backend.get_rng_state(device))
        yield
        backend.set_rng_state(torch.get_rng_state(), device)


def _pin(tensor):
    events["pins"] += 1
    copy = tensor.clone()
    copy.pinned = True
    return copy


def _lstm_cell(from_input, from_hidden, cell, input_bias, hidden_bias):
    """Off the CPU, `nn.LSTMCell` needs this kernel."""
    i, f, g, o = (from_input + from_hidden + input_bias + hidden_bias).chunk(4, dim=1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell, cell


def _gru_cell(from_input, from_hidden, hidden, input_bias, hidden_bias):
    """And `nn.GRUCell` needs this one."""
    (xr, xz, xn), (hr, hz, hn) = (
        (from_input + input_bias).chunk(3, 1),
        (from_hidden + hidden_bias).chunk(3, 1),
    )
    candidate = (xn + (xr + hr).sigmoid() * hn).tanh()
    return candidate.lerp(hidden, (xz + hz).sigmoid()), hidden


backend = Backend()
_setup_privateuseone_for_python_backend("standin", backend)
torch.Tensor.pin_memory = _pin
torch.autograd.set_multithreading_enabled(False)  # The engine knows of only one such device.
# Operations that get no tensor of ours, only the device, would not reach `__torch_dispatch__`.
_library = torch.library.Library("aten", "IMPL")
for _op in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default):
    _library.impl(_op, lambda *a, op=_op, **k: _run(op, *a, **k), "PrivateUse1")
_library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
_library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
_library.impl(
    "_copy_from", lambda x, to, queued=False: _run(_COPIES[1], to, x, queued), "PrivateUse1"
)
