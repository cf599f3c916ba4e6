"""transformers' mixture-of-experts layers, run through our expert products, and how checkpoints store the experts."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from common.errors import UserError
from recipes.shared.vlm.balancing import ReportsRouting, Routing
from recipes.shared.vlm.experts import count_choices, through_module, weigh_choices

# The matrices of one expert that make up each stacked parameter: in Qwen's files, and in Mixtral's.
MATRICES = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}


class SparseLayer(nn.Module, ReportsRouting):
    """A stock layer of the Qwen or Mixtral kind that also counts its router's choices."""

    self_attn: Any
    linear_attn: Any
    mlp: Any
    input_layernorm: nn.Module
    post_attention_layernorm: nn.Module

    def __init__(self, stock: Any) -> None:
        super().__init__()
        if getattr(stock.mlp, "jitter_noise", 0):
            raise UserError("the model's config.json sets router_jitter_noise, which is not implemented. Set it to 0.")
        for name, module in stock.named_children():
            self.add_module(name, module)

    def forward(self, x: Tensor, **inputs: Any) -> tuple[Tensor, Routing]:
        normed = self.input_layernorm(x)  # (1, tokens, width)
        if hasattr(self, "linear_attn"):
            x = x + self.linear_attn(normed, **inputs)
        else:
            x = x + self.self_attn(normed, attention_mask=None, **inputs)[0]
        tokens = self.post_attention_layernorm(x).squeeze(0)  # (tokens, width)
        logits, stock_weights, choices = self.mlp.gate(tokens)
        probabilities = logits.float().softmax(dim=-1)
        weights, choices = weigh_choices(probabilities, choices, getattr(self.mlp.gate, "norm_topk_prob", True))
        mixed, counts = through_experts(self.mlp.experts, tokens, choices, weights.to(stock_weights.dtype))
        if hasattr(self.mlp, "shared_expert"):
            mixed = mixed + self.mlp.shared_expert_gate(tokens).sigmoid() * self.mlp.shared_expert(tokens)
        return x + mixed, self.routing(counts, probabilities)


def through_experts(experts: Any, tokens: Tensor, choices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """What stock experts give for tokens (tokens, width), and how often each was chosen (1, experts)."""
    stacks = experts.gate_up_proj, experts.down_proj
    mixed = through_module(experts, tokens, choices, weights, *stacks, activation=experts.act_fn)
    routers = choices.new_zeros(len(choices))  # every token goes through the same router
    return mixed, count_choices(choices, routers, router_count=1, experts=experts.num_experts)


def keys_by_expert(name: str, key_of_parameter: Mapping[str, str]) -> list[str]:
    """The keys of a stacked parameter, if the files hold each expert's matrices apart. Otherwise none."""
    owner, _, stack = name.rpartition(".")
    keys: list[str] = []
    for matrices in MATRICES.get(stack, ()):
        expert = 0
        while f"{owner}.{expert}.{matrices[0]}.weight" in key_of_parameter:
            names = [f"{owner}.{expert}.{matrix}.weight" for matrix in matrices]
            keys += [key_of_parameter.get(one, one) for one in names]
            expert += 1
    return keys


def lay_experts_end_to_end(experts: Any) -> None:
    """(experts, out, in) becomes (experts * out, in), so that the files' matrices are runs of a parameter's rows."""
    for stack in MATRICES:
        setattr(experts, stack, nn.Parameter(getattr(experts, stack).flatten(0, 1)))
