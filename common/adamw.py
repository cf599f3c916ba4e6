"""torch's AdamW, applied to each rank's own slices."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from common.distributed.sharding import local_slice


class AdamW(torch.optim.AdamW):
    """Its state is sharded as the weights are, and checkpoints know it by this class's name.

    Only the update is handed plain tensors. With LoRA's hundreds of small weights, working out their sharding
    would keep the device waiting in every step.
    """

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                self.update(group, [weight for weight in group["params"] if weight.grad is not None])
        return loss

    def update(self, group: dict[str, Any], weights: list[Any]) -> None:
        states = [self._state_of(weight, group) for weight in weights]
        adamw(
            params=[local_slice(weight) for weight in weights],
            grads=[local_slice(weight.grad) for weight in weights],
            exp_avgs=[local_slice(state["exp_avg"]) for state in states],
            exp_avg_sqs=[local_slice(state["exp_avg_sq"]) for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            amsgrad=False,
            **{name: group[name] for name in ("lr", "weight_decay", "eps", "maximize", "fused")},
        )

    def _state_of(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros((), device=weight.device if group["fused"] else "cpu")
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
        return state
