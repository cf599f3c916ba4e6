"""Ming-Lite-Omni's vision and language path: transformers' Qwen2.5-VL tower, a projector, our decoder."""

from typing import Any

import torch.nn.functional as F
from torch import Size, Tensor, nn
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

from common.pretrained.weights import Stored
from recipes.ming.batch import Batch
from recipes.ming.chat import TowerInputs
from recipes.ming.families.ming_config import MingConfig
from recipes.ming.families.ming_decoder import Decoder, rotary_angles
from recipes.ming.model import Parts, Shape, VisionLanguageModel
from recipes.shared import qwen_tower


class Ming(VisionLanguageModel):
    routers = ("text", "image")

    def __init__(self, config: MingConfig) -> None:
        super().__init__()
        self.sizes = sizes = config.decoder
        self.vision = qwen_tower.use_packed_path(Qwen2_5_VisionTransformerPretrainedModel(config.tower))
        self.linear_proj = nn.Sequential(nn.Linear(config.tower.out_hidden_size, sizes.hidden_size))
        for _ in range(config.projector_depth - 1):
            self.linear_proj.append(nn.GELU()).append(nn.Linear(sizes.hidden_size, sizes.hidden_size))
        decoder = Decoder(sizes)
        head = nn.Linear(sizes.hidden_size, sizes.vocab_size, bias=False)
        self.model = nn.ModuleDict({"model": decoder, "lm_head": head})

        self.parts = Parts(decoder.word_embeddings, decoder.layers, decoder.norm, head, self.vision.blocks)
        self.part_prefixes = {"projector": ("linear_proj.",), "vision": ("vision.",)}
        self.shape = Shape(
            attention_width=sizes.num_attention_heads * sizes.head_dim,
            tower_width=config.tower.hidden_size,
            patches_per_token=config.tower.spatial_merge_size**2,
            active_expert_share=sizes.num_experts_per_tok / sizes.num_experts,
        )

    def encode_images(self, images: TowerInputs) -> list[Tensor]:
        vectors = self.linear_proj(self.vision(**images).pooler_output)
        return [F.normalize(vectors.float(), dim=-1).to(vectors.dtype)]

    def layer_inputs(self, hidden: Tensor, batch: Batch) -> dict[str, Any]:
        cos, sin = rotary_angles(batch.position_ids, self.sizes.rope_theta)
        return {"cos": cos, "sin": sin, "is_image": batch.input_ids == self.sizes.image_patch_token}

    def tower_attention_pairs(self, images: TowerInputs) -> int:
        return qwen_tower.attention_pairs(self.vision.config, images)

    def stored_as(self, name: str, shape: Size) -> Stored:
        owner, _, stack = name.rpartition(".")
        if not owner.endswith(".experts"):
            return Stored([name])
        matrices = ("gate_proj", "up_proj") if stack == "gate_up" else ("down_proj",)
        keys = []
        for expert in range(self.sizes.num_experts):
            keys += [f"{owner}.{expert}.{matrix}.weight" for matrix in matrices]
        return Stored(keys)
