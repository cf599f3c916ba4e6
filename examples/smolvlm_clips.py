"""Teach the pretrained SmolVLM2-256M to list the colours that a disc takes, and measure it in stock transformers.

    python examples/smolvlm_clips.py --save runs/clips

This script generates the clips. Each frame shows one of the three colours, so no frame alone gives the answer,
and all frames without their order give it only one time in six.
"""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import av
import jsonlines
import numpy as np
import torch
import tyro
from PIL import Image, ImageDraw
from tqdm import tqdm
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SCRIPT = Path(__file__).parent.parent / "train_ming_fsdp.py"
QUESTION = "Which colours does the disc take, in order?"
FRAMES, SIDE = 3, 256  # one frame a second
COLOURS = ("red", "green", "blue", "orange", "purple", "black")


@dataclass
class Config:
    save: Path = Path("runs/clips")
    """Gets the clips, the records and, in run/, the trained model."""
    training_clips: int = 96
    held_out_clips: int = 40


def discs(colours: list[str], random: np.random.RandomState) -> list[Image.Image]:
    """One frame for each colour. The disc's size and place change too."""
    frames = [Image.new("RGB", (SIDE, SIDE), "white") for _ in colours]
    for frame, colour in zip(frames, colours, strict=True):
        centre, radius = random.uniform(70, SIDE - 70, 2).tolist(), random.uniform(30, 70)
        ImageDraw.Draw(frame).circle(centre, radius, colour)
    return frames


def write_clip(path: Path, frames: list[Image.Image]) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=1)
        stream.codec_context.width = stream.codec_context.height = SIDE
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def write_clips(folder: Path, count: int, seed: int) -> list[tuple[Path, str]]:
    """Returns each clip with its answer."""
    folder.mkdir(parents=True, exist_ok=True)
    random, clips = np.random.RandomState(seed), []
    for number in range(count):
        colours = random.choice(COLOURS, FRAMES, replace=False).tolist()
        path = folder / f"{number}.mp4"
        write_clip(path, discs(colours, random))
        clips.append((path.absolute(), ", ".join(colours)))
    return clips


def write_processor(folder: Path) -> None:
    """Frames of 256 pixels a side instead of 512, which is enough for a disc and four times cheaper."""
    processor = AutoProcessor.from_pretrained(MODEL)
    processor.image_processor.max_image_size = processor.video_processor.max_image_size = {"longest_edge": SIDE}
    processor.image_seq_len //= 4
    processor.save_pretrained(folder)


def accuracy(model_folder: str | Path, processor_folder: Path, clips: list[tuple[Path, str]]) -> float:
    """The answer counts as right if it names the right colours in the right order, however it is phrased."""
    processor = AutoProcessor.from_pretrained(processor_folder)
    model = AutoModelForImageTextToText.from_pretrained(model_folder, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    message = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}
    prompt = processor.apply_chat_template([message], add_generation_prompt=True)
    metadata = {"total_num_frames": FRAMES, "fps": 1, "duration": FRAMES, "frames_indices": list(range(FRAMES))}
    right = 0
    for path, expected in tqdm(clips, desc=f"Scoring {model_folder}", disable=None):
        with av.open(str(path)) as container:
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        inputs = processor(text=prompt, videos=[frames], video_metadata=[metadata], return_tensors="pt")
        ids = model.generate(**inputs.to(model.device), do_sample=False, max_new_tokens=24, use_cache=True)
        answer = processor.decode(ids[0, inputs["input_ids"].size(1) :], skip_special_tokens=True).lower()
        right += ", ".join(re.findall("|".join(COLOURS), answer)) == expected
    return right / len(clips)


def main(cfg: Config) -> None:
    held_out = write_clips(cfg.save / "held-out", cfg.held_out_clips, seed=1)
    with jsonlines.open(cfg.save / "train.jsonl", "w") as file:
        for path, answer in write_clips(cfg.save / "train", cfg.training_clips, seed=0):
            messages = [{"role": "user", "content": f"<video>{QUESTION}"}, {"role": "assistant", "content": answer}]
            file.write({"messages": messages, "videos": [str(path)]})
    write_processor(cfg.save / "processor")
    before = accuracy(MODEL, cfg.save / "processor", held_out)

    command = [sys.executable, SCRIPT, "--load", MODEL, "--processor-path", cfg.save / "processor"]
    command += ["--data-path", cfg.save / "train.jsonl", "--save", cfg.save / "run"]
    command += ["--train", "llm", "projector", "--lr", 5e-5, "--global-batch-size", 4, "--num-workers", 1]
    subprocess.run(list(map(str, command)), check=True)

    after = accuracy(cfg.save / "run", cfg.save / "run", held_out)
    (cfg.save / "accuracy.json").write_text(json.dumps({"before": before, "after": after}) + "\n")
    print(f"Held-out accuracy on {len(held_out)} clips: {before:.3f} before, {after:.3f} after.")


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
