"""Mixed precision for a model that one process holds whole, without the copies that FSDP makes for its collectives.

From outside it behaves as under FSDP: parameters and their gradients are DTensors, and the layers see plain
tensors in the compute type only during a forward or backward pass through the root.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_leaves


class _Weight:
    """A parameter, and the plain tensor that stands in for it. They share their memory unless their types differ."""

    def __init__(self, original: nn.Parameter, mesh: DeviceMesh, dtype: torch.dtype) -> None:
        self.mesh, self.values = mesh, original.detach()
        self.stored = nn.Parameter(self._as_dtensor(self.values), original.requires_grad)
        self.working = nn.Parameter(self.values.to(dtype), original.requires_grad)
        self.is_copy = self.values.dtype != dtype
        self.places: list[tuple[nn.Module, str]] = []  # two, if the weight is tied
        if original.requires_grad:
            self.working.register_post_accumulate_grad_hook(self._take_gradient)

    def show_working(self) -> None:
        storage = self.working.untyped_storage()
        if self.is_copy and storage.size() == 0:
            storage.resize_(self.working.nbytes)
            self.working.data.copy_(self.values)  # through `data`, or autograd would refuse what it saved earlier
        for module, name in self.places:
            module._parameters[name] = self.working

    def show_stored(self) -> None:
        self._free_copy()
        for module, name in self.places:
            module._parameters[name] = self.stored

    def _take_gradient(self, working: Tensor) -> None:
        gradient, working.grad = working.grad, None
        assert gradient is not None
        if self.stored.grad is None:
            self.stored.grad = self._as_dtensor(gradient.to(self.values.dtype))
        else:
            self.stored.grad.to_local().add_(gradient)  # type: ignore[attr-defined]
        if working.ndim > 1:  # a bias can get its gradient before its block has been recomputed
            self._free_copy()

    def _free_copy(self) -> None:
        if self.is_copy:
            self.working.untyped_storage().resize_(0)

    def _as_dtensor(self, tensor: Tensor) -> DTensor:
        return DTensor.from_local(tensor, self.mesh, [Shard(0)])


class WorkingWeights:
    """Takes over a model whose parameters have storage. `unshard` and `reshard` do what FSDP's do."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh, dtype: torch.dtype) -> None:
        weights: dict[nn.Parameter, _Weight] = {}
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if parameter not in weights:
                    weights[parameter] = _Weight(parameter, mesh, dtype)
                    weights[parameter].show_stored()  # frees the copy at once, so that only one exists at a time
                weights[parameter].places.append((module, name))
        self.weights = list(weights.values())
        self.reshard()
        model.register_forward_pre_hook(self._before_forward)
        model.register_forward_hook(self._after_forward, always_call=True)

    def unshard(self) -> None:
        for weight in self.weights:
            weight.show_working()

    def reshard(self) -> None:
        for weight in self.weights:
            weight.show_stored()

    def _before_forward(self, model: nn.Module, inputs: Any) -> None:
        self.unshard()

    def _after_forward(self, model: nn.Module, inputs: Any, outputs: Any) -> None:
        differentiable = [one for one in tree_leaves(outputs) if isinstance(one, Tensor) and one.requires_grad]
        for output in differentiable:
            output.register_hook(self._before_backward)
        if not differentiable:
            self.reshard()

    def _before_backward(self, gradient: Tensor) -> None:
        self.unshard()  # another pass may have come between
        torch.autograd.Variable._execution_engine.queue_callback(self.reshard)
