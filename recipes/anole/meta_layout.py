"""Meta's folder: its names and settings, to the hub's and back."""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from common.data.text_files import read_json_object, read_text
from common.errors import UserError
from common.files import write_json
from recipes.anole.source import QK_NORM, QK_PROJECTION, SHARED, VQGAN, Source, hub_order
from recipes.anole.vocabulary import BOS
from recipes.shared.weight_files import read_weight_file

TOP_NAMES = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
LAYER_NAMES = {
    **{f"attention.w{x}": f"self_attn.{x}_proj" for x in "qkvo"},
    **{f"attention.{x}_normalization": f"self_attn.{x}_norm" for x in "qk"},
    **{f"feed_forward.w{n}": f"mlp.{x}_proj" for n, x in ((1, "gate"), (3, "up"), (2, "down"))},
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
SETTING_NAMES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
}
VQGAN_SETTING_NAMES = {
    "n_embed": "num_embeddings",
    "z_channels": "latent_channels",
    "ch": "base_channels",
    "ch_mult": "channel_multiplier",
    "out_ch": "out_channels",
    "double_z": "double_latent",
    **{
        name: name
        for name in ("embed_dim", "num_res_blocks", "resolution", "in_channels", "attn_resolutions", "dropout")
    },
}
VQGAN_PARTS = ("encoder.", "decoder.", "quant_conv.", "post_quant_conv.", "quantize.embedding.")
META_PLACEHOLDER, HUB_PLACEHOLDER = "<reserved08707>", "<image>"


def is_meta_folder(path: Path) -> bool:
    return (path / "models/7b/params.json").is_file()


def read_meta(path: Path) -> Source:
    models = path / "models/7b"
    params = read_json_object(models / "params.json")
    params |= params.get("model", {})
    if (models / "consolidate_params.json").is_file():
        params |= read_json_object(models / "consolidate_params.json")
    try:
        config = {hub: params[meta] for meta, hub in SETTING_NAMES.items() if meta != "n_kv_heads"}
        config["intermediate_size"] = _mlp_width(params["dim"], params.get("ffn_dim_multiplier"), params["multiple_of"])
    except KeyError as error:
        raise UserError(f"{models / 'params.json'} has no {error}.") from None
    if not params.get("qk_normalization", True):
        raise UserError(f"{models / 'params.json'}: qk_normalization is false, which no Chameleon has.")

    tokenizer = _rename_token(
        read_json_object(path / "tokenizer/text_tokenizer.json"), META_PLACEHOLDER, HUB_PLACEHOLDER
    )
    vocabulary_map = tokenizer.get("model", {}).get("vocab", {})
    tokenizer["post_processor"] = _prepend_bos(vocabulary_map.get(BOS))
    vq_config, vqgan = read_vqgan(path / "tokenizer")
    config |= {
        "num_key_value_heads": params.get("n_kv_heads") or params["n_heads"],
        "rope_theta": params.get("rope_theta", 10000.0),
        "swin_norm": params.get("swin_norm", False),
        "model_parallel_size": params.get("model_parallel_size", 1),
        "model_type": "chameleon",
        "vq_config": vq_config,
        "vocabulary_map": vocabulary_map,
    }
    stored = _read_first(models, "consolidated.pth", "consolidated.00.pth", "consolidated.safetensors")
    stored = {_rename(key, TOP_NAMES, LAYER_NAMES, "model."): t for key, t in stored.items() if key != "rope.freqs"}
    return Source(path, "meta", config, tokenizer, stored | vqgan)


def read_vqgan(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """From the folder that holds vqgan.yaml: the hub's `vq_config`, and the weights under the hub's names."""
    try:
        params = yaml.safe_load(read_text(folder / "vqgan.yaml"))["model"]["params"]
        params = params | params["ddconfig"]
        config = {hub: params[meta] for meta, hub in VQGAN_SETTING_NAMES.items()}
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise UserError(f"{folder / 'vqgan.yaml'} is not a VQGAN's settings (at {error}).") from None
    stored = _read_first(folder, "vqgan.ckpt", "vqgan.safetensors")
    return config, {VQGAN + key: tensor for key, tensor in stored.items() if key.startswith(VQGAN_PARTS)}


def write_meta(source: Source, folder: Path) -> None:
    if not source.shares_norms:
        raise UserError(f"the q/k norms of {source.path} differ from head to head, which Meta's layout cannot hold.")
    models, tokenizer, sizes = folder / "models/7b", folder / "tokenizer", source.sizes
    models.mkdir(parents=True)
    tokenizer.mkdir()

    tensors: dict[str, Tensor | None] = {"rope.freqs": None}  # Meta's loader insists on this surplus key
    to_meta = [{hub: meta for meta, hub in names.items()} for names in (TOP_NAMES, LAYER_NAMES)]
    for key in source.hub_tensors:
        if not key.startswith(VQGAN):
            tensor = source.read(key + SHARED if QK_NORM.search(key) else key)
            if QK_NORM.search(key) or QK_PROJECTION.search(key):
                tensor = tensor[hub_order(len(tensor), source.head_size).argsort()]
            tensors[_rename(key, to_meta[0], to_meta[1], "")] = tensor.clone()  # not its whole mapped file
    torch.save(tensors, models / "consolidated.pth")

    params = {meta: getattr(sizes, hub) for meta, hub in SETTING_NAMES.items()}
    width, usual = sizes.intermediate_size, _mlp_width(sizes.hidden_size, 1.0, 256)
    params["multiple_of"] = 256 if width == usual else width
    params["ffn_dim_multiplier"] = min(1.0, width / math.floor(8 * sizes.hidden_size / 3))
    params |= {"rope_theta": sizes.rope_parameters["rope_theta"], "qk_normalization": True, "swin_norm": False}
    write_json(models / "params.json", {"model": params})
    write_json(models / "consolidate_params.json", {"model_parallel_size": 1})

    vqgan = {key.removeprefix(VQGAN): source.read(key).clone() for key in source.hub_tensors if key.startswith(VQGAN)}
    torch.save({"state_dict": vqgan}, tokenizer / "vqgan.ckpt")
    settings = json.loads(sizes.vq_config.to_json_string(use_diff=False))
    settings = {"out_channels": 3, **settings, "attn_resolutions": settings["attn_resolutions"] or []}
    inner = {meta: settings[hub] for meta, hub in VQGAN_SETTING_NAMES.items()}
    outer = {name: inner.pop(name) for name in ("n_embed", "embed_dim")}
    (tokenizer / "vqgan.yaml").write_text(yaml.safe_dump({"model": {"params": {**outer, "ddconfig": inner}}}))
    plain = _rename_token(source.tokenizer, HUB_PLACEHOLDER, META_PLACEHOLDER) | {"post_processor": None}
    write_json(tokenizer / "text_tokenizer.json", plain)
    for part in (models, tokenizer):
        (part / "checklist.chk").write_text("".join(map(_checksum_line, sorted(part.iterdir()))))


def _mlp_width(width: int, multiplier: float | None, multiple_of: int) -> int:
    return math.ceil(math.floor((multiplier or 1) * math.floor(8 * width / 3)) / multiple_of) * multiple_of


def _rename(key: str, top: dict[str, str], in_layers: dict[str, str], prefix: str) -> str:
    module, _, kind = key.rpartition(".")
    layer = re.fullmatch(r"(?:model\.)?(layers\.\d+)\.(.+)", module)
    if layer and layer[2] in in_layers:
        return f"{prefix}{layer[1]}.{in_layers[layer[2]]}.{kind}"
    if module not in top:
        raise UserError(f"the weight {key} has no counterpart in the other layout.")
    return f"{top[module]}.{kind}"


def _rename_token(tokenizer: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    return json.loads(json.dumps(tokenizer).replace(json.dumps(old), json.dumps(new)))


def _prepend_bos(id_: int | None) -> dict[str, Any]:
    """As the hub's tokenizers do."""
    first, second = (
        [{"SpecialToken": {"id": BOS, "type_id": n}}, {"Sequence": {"id": name, "type_id": n}}]
        for n, name in enumerate("AB")
    )
    special = {BOS: {"id": BOS, "ids": [id_], "tokens": [BOS]}}
    return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": special}


def _checksum_line(path: Path) -> str:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()}  {path.name}\n"


def _read_first(folder: Path, *names: str) -> dict[str, Tensor]:
    for name in names:
        if (folder / name).is_file():
            return read_weight_file(folder / name)
    raise UserError(f"{folder} has no {' or '.join(names)}.")
