"""A CPU made to show the faults that only a GPU has."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.convolution_backward}


class Float16(TorchDispatchMode):
    "As on a T4: products of float16 numbers are summed in float32, and then rounded to float16, or to infinity."

    products = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket not in PRODUCTS or args[0].dtype != torch.float16:
            return function(*args, **(kwargs or {}))
        self.products += 1
        result = function(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **(kwargs or {}))
        return tree_map_only(torch.Tensor, torch.Tensor.half, result)


@contextmanager
def t4():
    "Training takes float16 with loss scaling, and prediction float32, as they do on Colab's free GPU."
    with pytest.MonkeyPatch.context() as patch, Float16() as mode:
        for module in "training.steps", "training.optimisers":
            patch.setattr(f"echodiffusion.{module}.fast_dtype", lambda device: torch.float16)
        patch.setattr("echodiffusion.models.base.fast_dtype", lambda device: torch.float32)
        yield mode


class Waits(TorchDispatchMode):
    "Lists the operations at which a GPU's host would wait: reading a value, and copying one from Python."

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        masked = function.overloadpacket is aten.index and any(i is not None and i.dtype == torch.bool for i in args[1])
        copied = function.overloadpacket is aten.lift_fresh and args[0].ndim > 0
        if masked or copied or function.overloadpacket in (aten._local_scalar_dense, aten.nonzero, aten.equal):
            self.seen.append(function)
        return function(*args, **(kwargs or {}))
