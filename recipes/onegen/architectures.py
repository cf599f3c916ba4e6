"""Which of transformers' language models we can pack. An untested kind is tried on a small copy."""

import copy
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from common.errors import UserError
from common.pretrained.model_folder import ModelFolder
from recipes.onegen.batch import pack
from recipes.onegen.model import OneGen
from recipes.onegen.rows import Row

TESTED = ("llama", "qwen2", "qwen3", "mistral")
# These are refused by name, because a trial with small random weights would not show their effect.
UNSUPPORTED_SETTINGS = ("attn_logit_softcapping", "final_logit_softcapping", "attention_chunk_size")
SMALL = {"vocab_size": 32, "intermediate_size": 32, "sliding_window": 3, "pad_token_id": 0}


def stock_class(folder: ModelFolder) -> str:
    """The name of transformers' own class for this model."""
    kind = folder.config.get("model_type")
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise UserError(f"{folder.path} holds a {kind!r} model, which transformers does not know as a causal LM.")
    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]


def read_sizes(folder: ModelFolder) -> Any:
    """The model's transformers config. A model that cannot be trained on packed rows is refused."""
    name = stock_class(folder)
    sizes = AutoConfig.from_pretrained(folder.path, trust_remote_code=False)
    if sizes.model_type not in TESTED and (reason := _why_unsupported(sizes)):
        raise UserError(f"{name} cannot be trained on packed rows: {reason}. Tested are: {', '.join(TESTED)}.")
    return sizes


def _why_unsupported(sizes: Any) -> str | None:
    for setting in UNSUPPORTED_SETTINGS:
        if getattr(sizes, setting, None):
            return f"it sets {setting}"
    layer_types = list(dict.fromkeys(getattr(sizes, "layer_types", None) or []))  # each once, in order
    if unsupported := set(layer_types) - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(unsupported))} layers"
    has_towers = sizes.get_text_config() is not sizes
    if has_towers or any("experts" in name and value for name, value in vars(sizes).items()):
        return "it has experts or towers"
    return _try_small_copy(sizes, layer_types)


@torch.no_grad()
def _try_small_copy(sizes: Any, layer_types: list[str]) -> str | None:
    """Compares a row that is packed behind another with the same row run alone. Returns what went wrong, if any."""
    small = copy.deepcopy(sizes)
    first_ids, second_ids = np.arange(1, 9), np.arange(9, 17)
    try:
        small.update({name: value for name, value in SMALL.items() if getattr(sizes, name, None)})
        one_layer_of_each_type: dict[str, Any] = {"num_hidden_layers": len(layer_types) or 1}
        if layer_types:
            one_layer_of_each_type["layer_types"] = layer_types
        small.update(one_layer_of_each_type)
        with torch.random.fork_rng([]):
            stock = AutoModelForCausalLM.from_config(small, dtype=torch.float32, attn_implementation="eager").eval()
        if stock.lm_head.bias is not None:
            return "its head has a bias"
        logits = stock(torch.from_numpy(second_ids[None])).logits[0]  # (8, vocabulary)
        expected = logits.log_softmax(-1)[range(7), second_ids[1:]]

        ours = OneGen(small).eval()
        ours.load_state_dict(stock.state_dict(), assign=True)
        first_row = Row(first_ids, is_target=np.zeros(8, bool), markers=[])
        second_row = Row(second_ids, is_target=np.arange(8) > 0, markers=[])
        batch = pack([first_row, second_row], slots=[])
        log_probs, _ = ours(batch)
        ours.count_flops(batch)  # fails if the layers lack Llama's attributes
    except Exception as error:  # any model's own code runs here
        return f"its layers are not laid out as Llama's ({type(error).__name__})"
    if not torch.allclose(log_probs, expected, atol=1e-4):
        return "packed rows give other results than separate ones"
    return None
