"""Gemma 4's decoder layer."""

from typing import Any

from torch import Tensor, nn

from recipes.shared.vlm.balancing import ReportsRouting, Routing
from recipes.shared.vlm.experts import weigh_choices
from recipes.shared.vlm.families.sparse import through_experts

KeysAndValues = tuple[Tensor, Tensor]


class Gemma4Layer(nn.Module, ReportsRouting):
    """The stock layer's modules. That layer hands its keys on through a dict, which sharding and recomputation miss.

    This one returns them, and `run_layers` gives them to the layers whose `takes_keys_of` names it.
    """

    def __init__(self, stock: Any, takes_keys_of: int | None) -> None:
        super().__init__()
        for name, module in stock.named_children():
            self.add_module(name, module)
        self.register_buffer("layer_scalar", stock.layer_scalar)
        self.takes_keys_of = takes_keys_of

    def forward(
        self: Any,
        x: Tensor,  # (1, tokens, width)
        per_layer_input: Tensor | None = None,  # (1, tokens, a small width): this layer's own embedding of the tokens
        keys_and_values: KeysAndValues | None = None,
        **inputs: Any,
    ) -> tuple[Tensor, Routing | None, KeysAndValues | None]:
        attention, routing = self.self_attn, None
        shared = {attention.layer_type: keys_and_values}
        attended, _ = attention(self.input_layernorm(x), attention_mask=None, shared_kv_states=shared, **inputs)
        x = x + self.post_attention_layernorm(attended)

        update = self.mlp(self.pre_feedforward_layernorm(x))
        if hasattr(self, "experts"):
            tokens = x.squeeze(0)
            probabilities, _, choices = self.router(tokens)
            weights, choices = weigh_choices(probabilities, choices)
            weights = weights * self.router.per_expert_scale[choices]
            mixed, counts = through_experts(self.experts, self.pre_feedforward_layernorm_2(tokens), choices, weights)
            routing = self.routing(counts, probabilities)
            update = self.post_feedforward_layernorm_1(update) + self.post_feedforward_layernorm_2(mixed)
        x = x + self.post_feedforward_layernorm(update)

        if per_layer_input is not None:
            gated = self.act_fn(self.per_layer_input_gate(x)) * per_layer_input
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(gated))
        for_later_layers = shared[attention.layer_type] if attention.store_full_length_kv else None
        return x * self.layer_scalar.to(x.dtype), routing, for_later_layers
