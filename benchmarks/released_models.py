"""Model folders with the sizes of released models, written without a network.

Their weight files are sparse and read as zeros, so they take no room. Their tokenizers are made up: the
vision-language models' know the words `w0`, `w1` and so on. The sizes are those of each model's own config.json.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

from benchmarks.grpo_audio import QWEN2_AUDIO_7B
from benchmarks.video_reward import QWEN2_VL_2B
from common.distributed.sharding import parameters_on_meta
from common.files import write_json
from common.pretrained.model_folder import ModelFolder, TensorSpec, create_shards, write_tensor
from recipes.anole.model import Anole
from recipes.anole.random_model import blank_source
from recipes.anole.source import QK_NORM
from recipes.grpo_audio.random_model import random_model
from recipes.ming.families import build_model
from recipes.ming.families.ming_chat import CONTROL_TOKENS
from recipes.ming.random_model import write_settings

CONTENT = "{% for part in m.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"
QWEN_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe helpful.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\n' }}"
    + CONTENT.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SMOL_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: "
    + CONTENT.replace("IMAGE", "<image>")
    + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
QWEN_MARKS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
SMOL_TOKENS = ["<end_of_utterance>", "<|im_start|>", "<fake_token_around_image>", "<global-img>"]
SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]

Sizes = dict[str, Any]


def _decoder(width: int, inner: int, layers: int, heads: int, key_heads: int, vocabulary: int, **more: Any) -> Sizes:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": key_heads} | more


QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
DECODERS: dict[str, Sizes] = {
    "llama": _decoder(4096, 11008, 32, 32, 32, 32000),  # Llama-2-7B
    "mistral": _decoder(4096, 14336, 32, 32, 8, 32000, sliding_window=4096),  # Mistral-7B-v0.1
    "qwen2": _decoder(3584, 18944, 28, 28, 4, 152064),  # Qwen2-7B
    "qwen3": _decoder(4096, 12288, 36, 32, 8, 151936, head_dim=128),  # Qwen3-8B
    "smolvlm": _decoder(576, 1536, 30, 9, 3, 49280),  # SmolVLM2-256M
    "qwen2_vl": QWEN2_VL_2B | {"vocab_size": 151936},
    "qwen2_5_vl": _decoder(2048, 11008, 36, 16, 2, 151936),  # Qwen2.5-VL-3B
    "qwen3_vl": _decoder(4096, 12288, 36, 32, 8, 151936, head_dim=128),  # Qwen3-VL-8B
    "qwen3_vl_moe": _decoder(2048, 6144, 48, 32, 4, 151936, head_dim=128, **QWEN3_EXPERTS),  # Qwen3-VL-30B-A3B
    "qwen2_audio": QWEN2_AUDIO_7B,
    "chameleon": {"vocab_size": 65536},  # transformers' defaults are Chameleon-7B's
    "ming": {},  # and `write_settings` has Ming-Lite-Omni v1.5's
}
QWEN3_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
QWEN_TOWERS: dict[str, Sizes] = {
    "qwen2_vl": {"depth": 32, "embed_dim": 1280, "num_heads": 16},
    "qwen2_5_vl": {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16},
    "qwen3_vl": QWEN3_TOWER,
    "qwen3_vl_moe": QWEN3_TOWER,
}


def write_model(family: str, folder: Path, layers: int | None = None, **changes: Any) -> Path:
    """`layers` cuts the decoder and the tower to so many. `changes` are to the decoder's sizes."""
    folder.mkdir(parents=True, exist_ok=True)
    decoder = DECODERS[family] | ({"num_hidden_layers": layers} if layers else {}) | changes
    writers = {"ming": _ming, "chameleon": _chameleon, "qwen2_audio": _qwen2_audio, "smolvlm": _smolvlm}
    writer = writers.get(family, _qwen if family in QWEN_TOWERS else _language_model)
    with parameters_on_meta():
        shapes = writer(family, folder, decoder, layers)
    create_shards(folder, {name: TensorSpec("BF16", tuple(shape)) for name, shape in shapes.items()})
    return folder


def fill_randomly(folder: Path, device: torch.device) -> None:
    """Give the weights values, for a model that is really going to run."""
    generator = torch.Generator(device).manual_seed(0)
    for name, stored in ModelFolder(folder).tensors.items():
        if len(stored.shape) > 1:
            noise = torch.randn(stored.shape, generator=generator, device=device)
            write_tensor(stored, noise * 0.5 / math.sqrt(math.prod(stored.shape[1:])))
        elif name.endswith("weight"):  # a norm's scale
            write_tensor(stored, torch.ones(stored.shape))


def _words(size: int, special: Sequence[str]) -> Tokenizer:
    words = [*special, *(f"w{number}" for number in range(size - len(special)))]
    tokenizer = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def _wrapped_words(size: int, special: Sequence[str]) -> Any:
    """The first special token ends a turn."""
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=_words(size, special), eos_token=special[0], pad_token=special[1]
    )


def _shapes(model: nn.Module) -> dict[str, Sequence[int]]:
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def _language_model(family: str, folder: Path, decoder: Sizes, layers: int | None) -> Mapping[str, Sequence[int]]:
    config = hf.AutoConfig.for_model(family, **decoder, bos_token_id=None, eos_token_id=0)
    config.save_pretrained(folder)
    # transformers loads Qwen2's tokenizer as byte-level BPE whatever its file says, so these spell text out.
    tokens = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"w{number}" for number in range(decoder["vocab_size"] - len(tokens))]
    letters = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, merges=[]))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    hf.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token=tokens[0]).save_pretrained(folder)
    return _shapes(hf.AutoModelForCausalLM.from_config(config))


def _qwen(family: str, folder: Path, decoder: Sizes, layers: int | None) -> Mapping[str, Sequence[int]]:
    tokenizer = _wrapped_words(decoder["vocab_size"], ["<|im_end|>", "<|im_start|>", *QWEN_MARKS.values()])
    is_third = family.startswith("qwen3")
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20] if is_third else [16, 24, 24]}
    tower = QWEN_TOWERS[family] | {"hidden_size" if family == "qwen2_vl" else "out_hidden_size": decoder["hidden_size"]}
    if layers:
        tower |= {"depth": layers, "deepstack_visual_indexes" if is_third else "fullatt_block_indexes": [layers - 1]}
    config = hf.AutoConfig.for_model(
        family,
        text_config=decoder | {"rope_parameters": rope, "bos_token_id": None, "eos_token_id": 0},
        vision_config=tower,
        tie_word_embeddings=not is_third,
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in QWEN_MARKS.items()},
    )
    config.save_pretrained(folder)
    pictures = hf.Qwen2VLImageProcessor(patch_size=config.vision_config.patch_size)
    videos = hf.Qwen3VLVideoProcessor() if is_third else hf.Qwen2VLVideoProcessor()
    processors = {"qwen2_vl": hf.Qwen2VLProcessor, "qwen2_5_vl": hf.Qwen2_5_VLProcessor}
    processor = processors.get(family, hf.Qwen3VLProcessor)(pictures, tokenizer, videos, chat_template=QWEN_TEMPLATE)
    processor.save_pretrained(folder)
    return _shapes(hf.AutoModelForImageTextToText.from_config(config))


def _smolvlm(family: str, folder: Path, decoder: Sizes, layers: int | None) -> Mapping[str, Sequence[int]]:
    tokenizer = _wrapped_words(decoder["vocab_size"], [*SMOL_TOKENS, "<image>"])
    tower = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "num_hidden_layers": layers or 12,
    }
    config = hf.SmolVLMConfig(
        text_config=decoder | {"model_type": "llama", "pad_token_id": 1},
        vision_config=tower | {"image_size": 512, "patch_size": 16},
        scale_factor=4,
        pad_token_id=1,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        tie_word_embeddings=False,
    )
    config.save_pretrained(folder)
    pictures = hf.SmolVLMImageProcessor(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    videos = hf.SmolVLMVideoProcessor()
    processor = hf.SmolVLMProcessor(pictures, tokenizer, videos, image_seq_len=64, chat_template=SMOL_TEMPLATE)
    processor.save_pretrained(folder)
    return _shapes(hf.AutoModelForImageTextToText.from_config(config))


def _qwen2_audio(family: str, folder: Path, decoder: Sizes, layers: int | None) -> Mapping[str, Sequence[int]]:
    encoder = {"encoder_layers": layers} if layers else {}
    model = random_model(folder, [], decoder | {"tie_word_embeddings": False}, encoder, "meta")
    model.config.save_pretrained(folder)
    return _shapes(model)


def _chameleon(family: str, folder: Path, decoder: Sizes, layers: int | None) -> Mapping[str, Sequence[int]]:
    source = blank_source(folder, [], decoder, {"num_embeddings": 8192})
    write_json(folder / "config.json", source.config)
    write_json(folder / "tokenizer.json", source.tokenizer)
    heads = source.sizes.num_attention_heads  # the hub repeats a q/k norm for each
    return {name: (heads, *shape) if QK_NORM.search(name) else shape for name, shape in _shapes(Anole(source)).items()}


def _ming(family: str, folder: Path, decoder: Sizes, layers: int | None) -> Mapping[str, Sequence[int]]:
    tower = {"depth": layers, "fullatt_block_indexes": [layers - 1]} if layers else {}
    write_settings(folder, _words(1000, CONTROL_TOKENS), decoder, tower, {})
    model, _ = build_model(ModelFolder(folder), folder)
    shapes: dict[str, Sequence[int]] = {}
    for name, parameter in model.named_parameters():
        keys = model.stored_as(name, parameter.shape).keys
        shapes |= dict.fromkeys(keys, (len(parameter) // len(keys), *parameter.shape[1:]))
    return shapes
