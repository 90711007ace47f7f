"""A GPU for machines that have none: `with StandIn("cuda") as gpu: script.main([..., "--device", "cuda"])`.

The arithmetic is the CPU's. The stand-in keeps track of which storages would lie on the device, refuses what the real
one would refuse, and gives it a random generator of its own. It says nothing about kernels, CUDA graphs or speed.
"""

import re
import sys
import weakref
from collections import Counter
from contextlib import ExitStack
from functools import cache
from importlib import resources
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo  # it must meet the real torch.Generator
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

ROOT = str(Path(__file__).parent.parent)
CROSSES_DEVICES = {"copy_", "_has_compatible_shallow_copy_type", "_parse_to", "__set__", "module_load", "set_"}
INDEXES = {"__getitem__", "__setitem__"}  # their indices may be on the host
READS_VALUES = {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::bincount", "aten::masked_select"}


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


@cache
def operator_table():
    """torch's own list of operators, with each one's kernels."""
    text = (resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    return {entry.partition("(")[0]: entry for entry in text.split("\n- func: ")[1:]}


@cache
def runs_on_mps(name):
    entry = operator_table().get(name, "")
    if delegate := re.search(r"structured_delegate: (\S+)", entry):
        return runs_on_mps(delegate[1])
    return "dispatch:" not in entry or bool(re.search(r"\b(MPS|Composite\w+)[:,]", entry))


class PlacedGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.is_cpu = torch.device(device).type == "cpu"


class Kernels(TorchDispatchMode):
    """Sees the operators that a call on the device comes down to."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if self.gpu.device.type == "mps" and not runs_on_mps(operator.name().removeprefix("aten::")):
            raise NotImplementedError(f"mps has no {operator}")
        if operator.name() in READS_VALUES and self.gpu.holds(args[0]):
            self.gpu.wait()
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(*args, **kwargs or {})
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.gpu.generator.get_state())
            result = operator(*args, **kwargs or {})
            self.gpu.generator.set_state(torch.get_rng_state())
        return result


class StandIn(TorchFunctionMode):
    def __init__(self, kind, free_bytes=80e9):
        super().__init__()
        self.device, self.free_bytes, self.generator = torch.device(kind, 0), free_bytes, torch.Generator()
        self.resident, self.pinned = weakref.WeakSet(), weakref.WeakSet()
        self.waits = Counter()  # how often the host waited for the device, by the line that made it

    def __enter__(self):
        backend, supports_foreach = getattr(torch, self.device.type), clip_grad._device_has_foreach_support
        replacements = [
            (backend, "get_rng_state", lambda device=None: self.generator.get_state()),
            (backend, "set_rng_state", lambda state, device=None: self.generator.set_state(state)),
            (backend, "manual_seed_all" if self.device.type == "cuda" else "manual_seed", self.seed),
            (torch.cuda, "mem_get_info", lambda device=None: (self.free_bytes, self.free_bytes)),
            (torch.cuda, "is_bf16_supported", lambda **_: False),
            (clip_grad, "_device_has_foreach_support", lambda _: supports_foreach(self.device)),
            (torch, "Generator", PlacedGenerator),
        ]
        self.patches = ExitStack()
        for replacement in replacements:
            self.patches.enter_context(mock.patch.object(*replacement))
        return super().__enter__()

    def __exit__(self, *error):
        self.patches.close()
        return super().__exit__(*error)

    def seed(self, seed):
        self.generator.manual_seed(seed ^ 0x5EED)  # a GPU's numbers are not the CPU's

    def holds(self, tensor):
        with torch._C.DisableTorchFunction():
            return tensor.untyped_storage() in self.resident

    def place(self, result):
        for tensor in tensors_in(result):
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("mps has no float64")
            self.resident.add(tensor.untyped_storage())
        return result

    def wait(self):
        frame = sys._getframe()
        while not (name := frame.f_code.co_filename).startswith(ROOT) or name == __file__ or "site-packages" in name:
            frame = frame.f_back
        self.waits[f"{Path(name).name}:{frame.f_code.co_name}"] += 1

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self.attribute(function, args[0])
        if name in ("to", "cpu"):
            return self.move(name, *args, **kwargs)
        if name == "pin_memory":
            self.pinned.add((copy := args[0].clone()).untyped_storage())
            return copy
        inputs = tensors_in((args, kwargs))
        there = any(map(self.holds, inputs))
        if name in ("numpy", "__array__", "tolist") and there:
            if name != "tolist" and not kwargs.get("force"):
                raise TypeError(f"a tensor on {self.device} has no NumPy view")
            self.wait()
            return function(args[0].detach().clone(), *args[1:], **kwargs)
        if name in CROSSES_DEVICES or name.startswith(("__reduce", "untyped_storage", "_typed_storage")):
            if name == "copy_" and self.holds(args[0]) != self.holds(args[1]):
                self.wait()
            return function(*args, **kwargs)
        if kwargs.get("device") is not None:
            there, kwargs["device"] = torch.device(kwargs["device"]).type == self.device.type, "cpu"
            if there and name in ("tensor", "as_tensor"):
                self.wait()
                return self.place(function(*args, **kwargs).clone())
        elif there:
            self.require_one_device(name, args, inputs)
        if kwargs.get("generator") and getattr(kwargs["generator"], "is_cpu", True) == there:
            raise RuntimeError(f"{name} got a generator of another device")
        if not there:
            return function(*args, **kwargs)
        with Kernels(self):
            return self.place(function(*args, **kwargs))

    def attribute(self, getter, tensor):
        if not self.holds(tensor):
            return getter(tensor)
        answers = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
        return answers[name] if (name := getter.__self__.__name__) in answers else self.place(getter(tensor))

    def move(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking = torch.device("cpu"), None, False
        if args and isinstance(args[0], Tensor):
            device, dtype = self.device if self.holds(args[0]) else device, args[0].dtype
        elif name == "to":
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        there = self.holds(tensor) if device is None else device.type == self.device.type
        crosses = there != self.holds(tensor)
        if crosses and not (non_blocking and tensor.untyped_storage() in self.pinned):
            self.wait()
        moved = tensor.to(dtype or tensor.dtype, copy=copy or crosses)
        return self.place(moved) if there else moved

    def require_one_device(self, name, args, inputs):
        """Only single numbers may come from the host. Indexing takes more, and waits for them."""
        strays = [tensor for tensor in inputs if not self.holds(tensor) and tensor.ndim]
        if name == "__setitem__" and type(args[1]) is int and args[0].ndim == 1 and not isinstance(args[2], Tensor):
            return self.wait()  # torch makes the number a tensor on the host, and copies it
        if strays and name in INDEXES and self.holds(args[0]):
            is_copy = all(isinstance(part, int | slice) for part in (args[1] if type(args[1]) is tuple else args[1:2]))
            if is_copy or not any(stray is value for stray in strays for value in args[2:]):
                return self.wait()
        if strays:
            raise RuntimeError(f"{name} got tensors on {self.device} and on the CPU")
