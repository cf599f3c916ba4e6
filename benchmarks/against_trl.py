"""Workloads of the vision-language recipe on models that transformers has, so that TRL can train them too."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoProcessor

from benchmarks.harness import Programs
from common.pretrained.hub import find_folder

SMOLVLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
WORDS = ("red", "green", "small", "round", "cat", "boat", "tree", "lamp")  # one token each
TINY = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 2, "num_key_value_heads": 1}


@dataclass(frozen=True)
class Workload:
    samples: int  # in a step; no sample comes twice
    words: tuple[int, int]  # fewest and most, in the question and in the answer
    picture_side: int
    steps: int
    warm_up_steps: int
    flags: tuple[object, ...]


WORKLOADS = {
    "smolvlm": Workload(4, (4, 16), 128, steps=4, warm_up_steps=1, flags=("--num-workers", 0)),
    # TRL has no budget of tokens, so both get its passes of 8 samples.
    "qwen": Workload(32, (20, 600), 448, steps=10, warm_up_steps=5, flags=("--micro-batch-size", 8)),
    "tiny-smolvlm": Workload(2, (4, 16), 128, steps=2, warm_up_steps=1, flags=("--num-workers", 0)),
}


def prepare(size: str, folder: Path, device: torch.device) -> Programs:
    from benchmarks.released_models import fill_randomly, write_model  # it imports every recipe

    workload, model = WORKLOADS[size], folder / "model"
    if size == "smolvlm":
        model.symlink_to(find_folder(SMOLVLM))
    elif size == "qwen":
        fill_randomly(write_model("qwen2_5_vl", model, num_hidden_layers=18), device)
    else:
        fill_randomly(write_model("smolvlm", model, layers=1, vocab_size=1000, **TINY), device)
    processor = AutoProcessor.from_pretrained(model)
    if size != "qwen":
        processor.image_processor.do_image_splitting = False
    processor.save_pretrained(folder / "processor")

    _write_records(workload, WORDS if size == "smolvlm" else [f"w{number}" for number in range(900)], folder)
    flags = ["--processor-path", folder / "processor", "--global-batch-size", workload.samples, "--no-shuffle"]
    steps = {"ours": workload.steps, "trl": workload.steps}
    return Programs(
        "train_ming_fsdp.py", "benchmarks.trl_baseline", steps, [*flags, *workload.flags], workload.warm_up_steps
    )


def _write_records(workload: Workload, words: list[str] | tuple[str, ...], folder: Path) -> None:
    generator, side = random.Random(0), workload.picture_side

    def text() -> str:
        return " ".join(generator.choices(words, k=generator.randint(*workload.words)))

    with (folder / "data.jsonl").open("w") as file:
        for number in range(workload.samples * workload.steps):
            Image.frombytes("RGB", (side, side), generator.randbytes(3 * side**2)).save(folder / f"{number}.jpg")
            messages = [{"role": "user", "content": f"<image>{text()}"}, {"role": "assistant", "content": text()}]
            print(json.dumps({"messages": messages, "images": [f"{number}.jpg"]}), file=file)
