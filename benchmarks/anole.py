"""Anole's workloads: a random model and random rows, written in the real file formats."""

import json
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Programs
from recipes.anole.layouts import open_source
from recipes.anole.random_model import write_random_model


@dataclass(frozen=True)
class Workload:
    sizes: dict[str, Any]
    vqgan: dict[str, Any]
    rows: int  # every step takes all of them
    steps: dict[str, int]  # by program


TINY = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 2, "vocab_size": 2048}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2}
WORKLOADS = {
    "tiny": Workload(
        TINY, {"num_embeddings": 256, "resolution": 128}, 16, dict.fromkeys(["ours", "stock", "original"], 6)
    ),
    "full": Workload(
        {"num_hidden_layers": 8, "vocab_size": 65536},
        {"num_embeddings": 8192},
        32,
        {"ours": 10, "stock": 10, "original": 4},
    ),
}
WORKLOADS["float8"] = replace(WORKLOADS["full"], steps=dict.fromkeys(["ours", "bf16", "stock"], 10))
WORKLOADS["tiny-float8"] = replace(WORKLOADS["tiny"], steps=dict.fromkeys(["ours", "bf16"], 6))


def prepare(size: str, folder: Path, device: torch.device) -> Programs:
    workload, generator = WORKLOADS[size], random.Random(0)
    write_random_model(folder / "model", [], workload.sizes, workload.vqgan, {}, device.type)
    v = open_source(folder / "model").vocabulary
    with (folder / "data.jsonl").open("w") as file:
        for _ in range(workload.rows):
            caption = generator.choices(range(v.eot + 2, v.size), k=generator.randint(20, 88))
            codes = generator.choices(range(len(v.id_of_code)), k=v.codes_per_image)
            file.write(json.dumps({"text_tokens": caption, "image_tokens": v.image_ids(codes)}) + "\n")
    flags = ["--global-batch-size", workload.rows]
    flags += ["--float8"] if "float8" in size else []
    return Programs("train_anole.py", "benchmarks.anole_baselines", workload.steps, flags)
