"""The video reward model's workloads: a random Qwen2-VL, and generated H.264 clips."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from benchmarks.harness import Programs
from recipes.video_reward.random_model import write_random_model, write_video
from recipes.video_reward.source import HEAD

RATE = 24


@dataclass(frozen=True)
class Workload:
    decoder: dict[str, Any]
    tower: dict[str, Any]
    frames: tuple[int, int, int]  # count, height, width
    max_frame_pixels: int
    prompt_words: int  # they stand in for the original's long rubrics
    lora_rank: int
    pairs: int  # every step takes all of them
    steps: dict[str, int]  # by program


TINY = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
QWEN2_VL_2B = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
QWEN2_VL_2B |= {"num_attention_heads": 12, "num_key_value_heads": 2}
WORKLOADS = {
    "tiny": Workload(
        TINY,
        {"depth": 2, "embed_dim": 64, "num_heads": 2},
        (48, 90, 160),
        12544,
        40,
        8,
        4,
        dict.fromkeys(["ours", "stock", "original"], 6),
    ),
    # Enough steps for the loader's head start to be used up, so that the wait for data is the steady one.
    "full": Workload(QWEN2_VL_2B, {}, (120, 720, 1280), 200704, 600, 64, 4, {"ours": 40, "stock": 10, "original": 4}),
}


def prepare(size: str, folder: Path, device: torch.device) -> Programs:
    workload, words = WORKLOADS[size], ["".join(random.Random(n).choices("abcdefgh", k=5)) for n in range(50)]
    write_random_model(folder / "model", [" " + " ".join(words)] * 9, workload.decoder, workload.tower, device.type)
    weights = load_file(folder / "model/model.safetensors")
    weights[HEAD] = (
        torch.randn(3, workload.decoder["hidden_size"]) / 50
    )  # at zero, any program's first loss would agree
    save_file(weights, folder / "with-head")
    (folder / "with-head").replace(folder / "model/model.safetensors")

    count, height, width = workload.frames
    with (folder / "data.jsonl").open("w") as file:
        for pair in range(workload.pairs):
            for side in "AB":
                coarse = np.random.RandomState([pair, ord(side)]).randint(
                    256, size=(height // 6, width // 3, 3), dtype=np.uint8
                )
                scene = np.asarray(Image.fromarray(coarse).resize((2 * width, height)))
                frames = (np.ascontiguousarray(scene[:, 3 * n : 3 * n + width]) for n in range(count))
                write_video(folder / f"{pair}{side}.mp4", frames, RATE, crf="20")
            prompt = " ".join(random.Random(pair).choices(words, k=workload.prompt_words))
            row = {
                "path_A": f"{pair}A.mp4",
                "path_B": f"{pair}B.mp4",
                "prompt": prompt,
                "VQ": "A",
                "MQ": "B",
                "TA": "same",
            }
            print(json.dumps(row), file=file)

    flags = ["--global-batch-size", workload.pairs, "--lora-rank", workload.lora_rank, "--num-workers", 14]
    flags += [
        "--max-frame-pixels",
        workload.max_frame_pixels,
        "--val-fraction",
        0,
        "--save-epochs",
        0,
        "--log-every",
        1,
    ]
    return Programs("train_video_reward.py", "benchmarks.video_reward_baselines", workload.steps, flags)
