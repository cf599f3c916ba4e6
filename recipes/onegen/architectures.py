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
# Small random weights would not show these.
UNSUPPORTED_SETTINGS = ("attn_logit_softcapping", "final_logit_softcapping", "attention_chunk_size")
SMALL = {"vocab_size": 32, "intermediate_size": 32, "sliding_window": 3, "pad_token_id": 0}


def stock_class(folder: ModelFolder) -> str:
    kind = folder.config.get("model_type")
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise UserError(f"{folder.path} holds a {kind!r} model, which transformers does not know as a causal LM.")
    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]


def read_sizes(folder: ModelFolder) -> Any:
    name, sizes = stock_class(folder), AutoConfig.from_pretrained(folder.path, trust_remote_code=False)
    if sizes.model_type not in TESTED and (reason := _why_not(sizes)):
        raise UserError(f"{name} cannot be trained on packed rows: {reason}. Tested are: {', '.join(TESTED)}.")
    return sizes


@torch.no_grad()
def _why_not(sizes: Any) -> str | None:
    if setting := next((name for name in UNSUPPORTED_SETTINGS if getattr(sizes, name, None)), None):
        return f"it sets {setting}"
    kinds = list(dict.fromkeys(getattr(sizes, "layer_types", None) or []))
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(others))} layers"
    if sizes.get_text_config() is not sizes or any("experts" in name and value for name, value in vars(sizes).items()):
        return "it has experts or towers"
    small, ids = copy.deepcopy(sizes), np.arange(1, 17)
    try:
        small.update({name: value for name, value in SMALL.items() if getattr(sizes, name, None)})
        small.update({"num_hidden_layers": len(kinds) or 1} | ({"layer_types": kinds} if kinds else {}))
        with torch.random.fork_rng([]):
            stock = AutoModelForCausalLM.from_config(small, dtype=torch.float32, attn_implementation="eager").eval()
        if stock.lm_head.bias is not None:
            return "its head has a bias"
        expected = stock(torch.from_numpy(ids[None, 8:])).logits[0].log_softmax(-1)[range(7), ids[9:]]
        ours = OneGen(small).eval()
        ours.load_state_dict(stock.state_dict(), assign=True)
        batch = pack([Row(ids[:8], np.zeros(8, bool), []), Row(ids[8:], np.arange(8) > 0, [])], [])
        found = ours(batch)[0]
        ours.count_flops(batch)
    except Exception as error:  # any model's own code runs here
        return f"its layers are not laid out as Llama's ({type(error).__name__})"
    return None if torch.allclose(found, expected, atol=1e-4) else "packed rows give other results than separate ones"
