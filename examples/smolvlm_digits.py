"""Teach the pretrained SmolVLM2-256M to read handwritten digits, on the tuned path, and measure it in transformers.

    pip install scikit-learn
    python examples/smolvlm_digits.py --save runs/digits

The pictures are the 8x8 scans that scikit-learn ships: E. Alpaydin and C. Kaynak, "Optical Recognition
of Handwritten Digits", UCI Machine Learning Repository, CC BY 4.0.
"""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jsonlines
import numpy as np
import torch
import tyro
from PIL import Image
from sklearn.datasets import load_digits
from tqdm import tqdm
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SCRIPT = Path(__file__).parent.parent / "train_ming_fsdp.py"
QUESTION = "Which digit is this? Answer with one digit."
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@dataclass
class Config:
    save: Path = Path("runs/digits")
    """Gets the pictures, the records and, in run/, the trained model."""
    training_pictures: int = 240
    held_out_pictures: int = 80
    processes: int | None = None
    """Default: one for each GPU, or two on a CPU."""
    precision: Literal["bf16", "fp32"] = "bf16"
    compile: bool = True
    """Compile the blocks. On a CPU this needs a C++ compiler."""


def write_data(cfg: Config) -> list[tuple[Path, int]]:
    """Writes train.jsonl and returns the held-out pictures with their digits."""
    digits, labelled = load_digits(), []
    (cfg.save / "images").mkdir(parents=True, exist_ok=True)
    for index in np.random.RandomState(0).permutation(1797)[: cfg.held_out_pictures + cfg.training_pictures]:
        path = cfg.save / "images" / f"{index}.png"
        scan = Image.fromarray((255 - digits.images[index] * 255 / 16).astype(np.uint8))
        scan.resize((128, 128), Image.Resampling.BICUBIC).save(path)
        labelled.append((path, int(digits.target[index])))
    with jsonlines.open(cfg.save / "train.jsonl", "w") as file:
        for path, digit in labelled[cfg.held_out_pictures :]:
            messages = [{"role": "user", "content": f"<image>{QUESTION}"}, {"role": "assistant", "content": str(digit)}]
            file.write({"messages": messages, "images": [f"images/{path.name}"]})
    return labelled[: cfg.held_out_pictures]


def accuracy(model_folder: str | Path, processor_folder: Path, held_out: list[tuple[Path, int]]) -> float:
    """Stock transformers alone. The first digit or digit's name in the answer counts, however it is phrased."""
    processor = AutoProcessor.from_pretrained(processor_folder)
    model = AutoModelForImageTextToText.from_pretrained(model_folder, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    prompt = processor.apply_chat_template([message], add_generation_prompt=True)
    right = 0
    for path, digit in tqdm(held_out, desc=f"Scoring {model_folder}", disable=None):
        inputs = processor(text=prompt, images=[Image.open(path).convert("RGB")], return_tensors="pt").to(model.device)
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=12, use_cache=True)
        answer = processor.decode(ids[0, inputs["input_ids"].size(1) :], skip_special_tokens=True)
        named = re.search(rf"\d|\b(?:{'|'.join(WORDS)})\b", answer.lower())
        right += named is not None and named[0] in (str(digit), WORDS[digit])
    return right / len(held_out)


def write_processor(cfg: Config) -> Path:
    """One tile a picture instead of 17: a digit has no finer detail. The export keeps this setting."""
    processor = AutoProcessor.from_pretrained(MODEL)
    processor.image_processor.do_image_splitting = False
    processor.save_pretrained(cfg.save / "processor")
    return cfg.save / "processor"


def main(cfg: Config) -> None:
    held_out, processor = write_data(cfg), write_processor(cfg)
    before = accuracy(MODEL, processor, held_out)

    processes = cfg.processes or torch.cuda.device_count() or 2
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", processes]
    command += [SCRIPT, "--load", MODEL, "--processor-path", processor]
    command += ["--data-path", cfg.save / "train.jsonl", "--save", cfg.save / "run"]
    command += ["--train", "llm", "projector", "--lr", 5e-5, "--global-batch-size", 8, "--num-workers", 1]
    command += ["--precision", cfg.precision, "--compile" if cfg.compile else "--no-compile"]
    subprocess.run(list(map(str, command)), check=True)

    after = accuracy(cfg.save / "run", cfg.save / "run", held_out)
    (cfg.save / "accuracy.json").write_text(json.dumps({"before": before, "after": after}) + "\n")
    print(f"Held-out accuracy on {len(held_out)} pictures: {before:.3f} before, {after:.3f} after.")


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
