"""Models in the hub's layout: finding them, reading their weights, LoRA and their vocabulary."""

from common.pretrained.hub import find_folder_once
from common.pretrained.lora import initialise_lora
from common.pretrained.model_folder import ModelFolder
from common.pretrained.weights import match_layout

__all__ = ["ModelFolder", "find_folder_once", "initialise_lora", "match_layout"]
