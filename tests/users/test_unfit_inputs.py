"""What tests/ming/test_unfit_inputs.py and test_added_tokens.py show for conversations holds in the other recipes."""

import json
import math

import numpy as np
import pytest
import torch

from tests.anole import helpers as anole
from tests.cases import CASES
from tests.grpo_audio import helpers as audio
from tests.grpo_audio.test_channels import write_channels
from tests.launcher import launch, metrics
from tests.ming.helpers import REFERENCE, edited_model, write_records
from tests.ming.test_added_tokens import CODES, with_codes
from tests.video_reward.test_odd_clips import write_timed

pytestmark = pytest.mark.ci

LENGTH_FLAGS = {"onegen": "--max-length", "video_reward": "--max-length", "grpo_audio": "--max-prompt-length"}


@pytest.mark.parametrize("recipe", ["dpo", "grpo", *LENGTH_FLAGS])
def test_a_length_past_the_models_positions_is_refused(tmp_path, recipe):
    flag = LENGTH_FLAGS.get(recipe, "--seq-length")
    job = CASES[recipe](tmp_path)
    if recipe in ("dpo", "grpo"):
        config = json.loads((job.model / "config.json").read_text())
        config["llm_config"]["max_position_embeddings"] = 4096
        (job.model / "config.json").write_text(json.dumps(config))
    error = job.run(tmp_path / "run", "--check", flag, 50000, check=False).error
    assert f"{flag} is 50,000 tokens" in error and "positions" in error


@pytest.mark.parametrize("recipe", ["onegen", "grpo_audio"])
def test_a_recipe_that_shows_no_pictures_refuses_one_unless_it_is_a_remark(tmp_path, recipe):
    job = CASES[recipe](tmp_path)
    write_records(job.data, [json.loads(line) | {"image_path": "a.png"} for line in job.data.read_text().splitlines()])
    assert "`image_path` holds media" in job.run(tmp_path / "run", "--check", check=False).error
    job.run(tmp_path / "run", "--check", "--columns", "meta_image_path=image_path")


def test_anole_refuses_a_stray_picture_and_a_nan_weight(tmp_path):
    one = {"prompt": "a", "response": "b", "image_path": str(REFERENCE / "images/a.png")}
    flags = ("--data-path", write_records(tmp_path / "data.jsonl", [one]), "--output", tmp_path / "tokens.jsonl")
    assert (
        "`image_path` holds media" in launch("recipes.anole.tokenize", "--load", anole.HUB, *flags, check=False).error
    )

    model = edited_model(tmp_path / "model", lambda all_: all_["lm_head.weight"][7].fill_(math.nan), source=anole.HUB)
    flags = ("--load", model, "--vqgan", anole.META, "--prompt", "a", "--output", tmp_path / "pictures")
    assert "hold NaN or infinity" in launch("recipes.anole.generate", *flags, check=False).error


def test_the_video_reward_holds_a_last_frame_by_its_own_flag_whatever_is_cached(tmp_path):
    job = CASES["video_reward"](tmp_path)
    for name, codec in (("a.avi", "mpeg4"), ("a.mov", "mpeg4")):
        write_timed(tmp_path / name, [1] * 9 + [31], codec)
    write_records(job.data, [{"path_A": "a.avi", "path_B": "a.mov", "prompt": "", "VQ": "A", "TA": "B"}])
    tokens = []
    for name, more in (("original", ("--original-media",)), ("default", ())):
        job.run(tmp_path / name, "--train-iters", 1, "--global-batch-size", 1, "--fps", 2, *more)
        tokens.append(metrics(tmp_path / name)[0]["tokens"])
    assert tokens[0] < tokens[1]


def supervised(tmp_path, name, rows, *more, **options):
    data = write_records(tmp_path / f"{name}.jsonl", rows)
    flags = ("--load", audio.MODEL, "--data-path", data, "--save", tmp_path / name, "--num-workers", 0)
    flags += ("--stage", "sft", "--safe-data-file", "none", "--original-data-file", "none", "--train-iters", 1)
    return launch(audio.SCRIPT, *flags, *more, **options)


def test_audio_training_hears_both_channels(tmp_path):
    pcm = 2 * np.random.RandomState(0).randint(-4000, 4000, (16000, 2))
    sounds = {"stereo": pcm, "mixed": pcm.sum(1, keepdims=True) // 2, "first": pcm[:, :1]}

    def loss(run, name, *more):
        row = {"audio_path": str(write_channels(tmp_path / f"{name}.wav", sounds[name])), "response": "Two."}
        supervised(tmp_path, run, [row], *more)
        return metrics(tmp_path / run)[0]["loss"]

    mixed, first = loss("mixed", "mixed"), loss("first", "first")
    assert loss("default", "stereo") == mixed != first == loss("original", "stereo", "--original-media")


def test_audio_training_takes_added_tokens_or_refuses_them_by_name(tmp_path):
    sound = write_channels(tmp_path / "a.wav", np.random.RandomState(0).randint(-4000, 4000, (16000, 1)))
    rows, model = [{"audio_path": str(sound), "response": CODES[0]}], with_codes(audio.MODEL, tmp_path / "a", spare=100)
    assert "<|audio_7|> is token" in supervised(tmp_path, "past", rows, "--load", model, check=False).error

    def add_rows(tensors):
        for key in [key for key in tensors if key.endswith(("embed_tokens.weight", "lm_head.weight"))]:
            tensors[key] = torch.cat([tensors[key], tensors[key].mean(0).expand(128, -1)])

    def count_them(config):
        config["text_config"]["vocab_size"] += 128

    flags = ("--load", edited_model(tmp_path / "resized", add_rows, count_them, source=model))
    refused = supervised(tmp_path, "lora", rows, *flags, "--lora-rank", 2, check=False)
    assert "no trained row for <|audio_7|>" in refused.error
    supervised(tmp_path, "code", rows, *flags)
    supervised(tmp_path, "letter", [rows[0] | {"response": "a"}], *flags)
    assert metrics(tmp_path / "code")[0]["tokens"] == metrics(tmp_path / "letter")[0]["tokens"]
