"""SmolVLM2, whose tower sees a picture as square tiles of one size."""

from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

from common.errors import UserError
from common.pretrained.model_folder import ModelFolder
from recipes.ming.chat import TowerInputs
from recipes.ming.families.stock import StockChat, StockModel
from recipes.ming.model import Shape
from recipes.shared.vision_language import SmolVLMArchitecture


class SmolVLM(StockModel):
    def __init__(self, source: ModelFolder) -> None:
        super().__init__(source)
        self.adopt(SmolVLMArchitecture(self.stock_config))
        self.shape = Shape(self.attention_width, self.architecture.tower_width, self.stock_config.scale_factor**2)

    @property
    def decoder(self) -> Any:
        return self.model.text_model

    def encode_images(self, images: TowerInputs) -> list[Tensor]:
        return self.architecture.encode(self.model, images["tiles"], images)

    def tower_attention_pairs(self, images: TowerInputs) -> int:
        return self.architecture.attention_pairs(images["tiles"], images)


class SmolVLMChat(StockChat):
    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__(folder, config)
        self.tile_side = self.image_processor.max_image_size["longest_edge"]
        self.tokens_per_tile = (self.tile_side // self.tower.patch_size // config.scale_factor) ** 2
        # Otherwise transformers miscounts the tiles of a picture that it has not decoded.
        if self.image_processor.do_image_splitting and self.image_processor.size["longest_edge"] % self.tile_side:
            raise UserError(f"{folder}: the processor's `size` must be a multiple of its `max_image_size`.")

    def image_text(self, height: int, width: int) -> str:
        _, rows, columns = self.image_processor.get_number_of_image_patches(height, width, {})
        processor = self.processor
        tokens = processor.fake_image_token, processor.image_token, processor.global_image_token
        return get_image_prompt_string(rows, columns, processor.image_seq_len, *tokens)

    def tower_inputs(self, images: list[Image]) -> tuple[TowerInputs, int]:
        if images:
            tiles = self.image_processor(images=[images], return_tensors="pt")["pixel_values"][0]
        else:
            tiles = torch.zeros(1, 3, self.tile_side, self.tile_side)
        return {"tiles": tiles}, len(tiles) * self.tokens_per_tile
