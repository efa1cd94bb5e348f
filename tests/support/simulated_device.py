"""A strict second torch device, "sim", for machines that have no accelerator.

It is registered the way out-of-tree accelerators (Ascend's "npu", for one) are, and computes
real values on the CPU. Like a real GPU it refuses an operation that mixes its tensors with
host tensors, refuses .numpy(), and counts what crosses the bus:

    import simulated_device as sim
    x = torch.ones(3, device="sim")
    x - torch.ones(3)        # RuntimeError: expected all tensors to be on the same device
    sim.traffic.clear(); x.tolist(); sim.traffic   # {"to_host": 1, "to_host_bytes": 12}

Importing it changes the process for good, so use it in a process of its own. It has one index and
copies at once, so it cannot show a tensor on the wrong GPU or a race on a pinned buffer.
Pinned memory, torch.accelerator.synchronize() and memory queries raise on it. Events and streams
exist.
"""

from collections import Counter
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
aten = torch.ops.aten
DEVICE = torch.device("sim", 0)

#: "to_device" and "to_host" copies with their "_bytes", and "sync": hidden waits for the device.
traffic: Counter[str] = Counter()

_HOST_INDICES_ALLOWED = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default}
_WAITS = {
    aten._local_scalar_dense.default,
    aten.item.default,
    aten.is_nonzero.default,
    aten.nonzero.default,
    aten.masked_select.default,
    aten.equal.default,
    aten._unique2.default,
    aten.bincount.default,
}


class SimTensor(torch.Tensor):
    host: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host: torch.Tensor) -> "SimTensor":
        # Never an inference tensor: those skip the dispatch layer that splits composite operators.
        with torch.inference_mode(False):
            self = torch.Tensor._make_wrapper_subclass(
                cls,
                host.shape,
                strides=host.stride(),
                storage_offset=host.storage_offset(),
                dtype=host.dtype,
                device=DEVICE,
            )
        self.host = host
        return self

    def __repr__(self) -> str:
        return f"sim({self.host!r})"

    def tolist(self) -> Any:
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(op, *args, **(kwargs or {}))


def _count(direction: str, tensor: torch.Tensor) -> None:
    traffic[direction] += 1
    traffic[direction + "_bytes"] += tensor.nbytes


def _unwrap(value: Any) -> Any:
    if isinstance(value, SimTensor):
        return value.host
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    if op is aten.copy_.default:
        target, source = args[:2]
        if isinstance(target, SimTensor) != isinstance(source, SimTensor):
            _count("to_device" if isinstance(target, SimTensor) else "to_host", source)
        _unwrap(target).copy_(_unwrap(source))
        return target
    if op is aten._to_copy.default and getattr(kwargs.get("device"), "type", "") == "cpu":
        _count("to_host", args[0])
        return args[0].host.to(kwargs.get("dtype"), copy=True)
    if op.overloadpacket is aten.to or op is aten.type_as.default:
        return op.decompose(*args, **kwargs)
    if op is aten.histc.default:  # accelerators take integers here, the CPU does not
        return SimTensor(op(args[0].host.double(), *args[1:], **kwargs).to(args[0].dtype))

    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    strays = [t for t in tensors if not isinstance(t, SimTensor) and t.dim() > 0]
    if op in _HOST_INDICES_ALLOWED and isinstance(args[0], SimTensor):
        indices = [i for i in args[1] if i is not None]
        strays = [t for t in strays if not any(t is i for i in indices)]
        for index in indices:
            if not isinstance(index, SimTensor):
                _count("to_device", index)
            elif index.dtype == torch.bool and op is aten.index.Tensor:
                traffic["sync"] += 1
    if strays and op is not aten._has_compatible_shallow_copy_type.default:
        raise RuntimeError(
            f"{op}: expected all tensors to be on the same device, found sim and cpu"
        )
    if op is aten._has_compatible_shallow_copy_type.default:
        return False
    traffic["sync"] += op in _WAITS

    result = op(*tree_map(_unwrap, args), **tree_map(_unwrap, kwargs))
    if getattr(kwargs.get("device"), "type", "") == "cpu":
        return result
    given = {id(t.host): t for t in tensors if isinstance(t, SimTensor)}

    def wrap(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        same = given.get(id(value))
        return same if same is not None and same.shape == value.shape else SimTensor(value)

    return tree_map(wrap, result)


def _copy_from(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> Any:
    return _run(aten.copy_.default, target, source)


_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", _copy_from, "PrivateUse1")
for _factory in (
    aten._local_scalar_dense.default,  # torch.tensor() of a list of scalars calls this directly
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
    aten.eye.m,
):
    _library.impl(_factory, lambda *a, _op=_factory, **k: _run(_op, *a, **k), "PrivateUse1")
