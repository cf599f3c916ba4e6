"""The numbers that the original gives."""

import csv
import hashlib
import json
import re

import numpy as np
import pytest
import torch
from pytest import approx

from recipes.shared.video.video_file import probe, read_frames
from recipes.video_reward.accuracy import accuracies
from recipes.video_reward.backbones import PIXELS
from recipes.video_reward.data import Batch
from recipes.video_reward.frames import FrameRule
from recipes.video_reward.pairs import LABELS, UNLABELLED, PairFile
from recipes.video_reward.prompts import CONSTANTS, build_template
from recipes.video_reward.scorer import Scorer
from tests.launcher import metrics
from tests.onegen.helpers import read_lines
from tests.video_reward.helpers import (
    DIMENSIONS,
    EXPECTED,
    PAIRS,
    REFERENCE,
    THEIR_PROMPTS,
    needs_upstream,
    short_prompts,
    tool,
    train,
)
from train_video_reward import summed_loss

pytestmark = pytest.mark.every_version

CLIPS = EXPECTED["clips"]
PROMPTS = [row["prompt"] for row in csv.DictReader(PAIRS.open()) for _ in "AB"]


def wanted(value):
    return value[value["want"]] if isinstance(value, dict) else value


def rewards_of(lines):
    return np.array([[line[name] for name in DIMENSIONS] for line in lines])


def loss_of(rewards, loss_type):
    pairs = PairFile(PAIRS).pairs(DIMENSIONS)[0]
    batch = Batch(None, torch.tensor([pair.labels for pair in pairs]), torch.tensor([pair.opinions for pair in pairs]))
    return summed_loss(torch.as_tensor(rewards).float().view(4, 2, 3), batch, loss_type).item() / 12


def test_frames(tmp_path):
    maker = Scorer(REFERENCE / "reward", prompts=short_prompts(tmp_path), device="cpu").maker
    settings = json.loads((REFERENCE / "model/preprocessor_config.json").read_text())
    mean, std = (torch.tensor(settings[key])[:, None] for key in ("image_mean", "image_std"))
    for name, expected in CLIPS.items():
        video = probe(REFERENCE / name)
        assert {"height": video.height, "width": video.width, "frames": video.frames, "fps": video.rate} == expected[
            "source"
        ]
        assert (indices := FrameRule().indices(video.frames, video.rate)) == expected["frame_indices"]
        assert hashlib.sha256(read_frames(video, indices).tobytes()).hexdigest() == expected["sampled_rgb_sha256"]
        inputs = maker.pack([maker.load(REFERENCE / name, "")]).video
        pixels = (inputs[PIXELS] / 255 - mean) / std
        assert inputs["grid_thw"].tolist() == [expected["video_grid_thw"]]
        assert [pixels.mean(), pixels.std()] == approx(
            [expected["pixel_values"][key] for key in ("mean", "std")], abs=1e-4
        )


def test_sampling_and_resizing_tables():
    for case in EXPECTED["sampling_table"]:
        rule = FrameRule(case["sample_type"], case["fps"], case["num_frames"])
        assert rule.indices(case["total_frames"], case["video_fps"]) == case["indices"]
    for case in EXPECTED["resize_table"]:
        size = FrameRule(max_frame_pixels=case["max_frame_pixels"]).size(case["height"], case["width"], 28)
        assert list(size) == case["resized_hw"]


@needs_upstream
def test_prompts_from_json_and_from_python_that_is_not_run(tmp_path):
    theirs = json.loads(THEIR_PROMPTS.read_text())
    described = {key: [one["name"], one["description"]] for key, one in theirs["dimensions"].items()}
    lines = [f'{name} = """{theirs["templates"][kind]}"""' for kind, name in CONSTANTS.items()]
    source = "\n".join(["raise SystemExit", *lines, f"DIMENSION_DESCRIPTIONS = {described}"])
    (tmp_path / "prompt_template.py").write_text(source, newline="\r\n")
    for file in (THEIR_PROMPTS, tmp_path / "prompt_template.py"):
        for case in EXPECTED["prompt_sha256"]:
            text = case["text_prompt"].join(build_template(case["template"], case["dimensions"], file))
            assert hashlib.sha256(text.encode()).hexdigest() == case["sha256"]


@needs_upstream
def test_rewards_losses_and_accuracy_through_the_commands(tmp_path):
    flags = ("--prompts", THEIR_PROMPTS, "--data-path", PAIRS)
    tool("score", "--load", REFERENCE / "reward", *flags, "--output", tmp_path / "raw", "--raw", processes=2)
    lines = read_lines(tmp_path / "raw")
    assert [(line["path"].removeprefix("./"), line["prompt"]) for line in lines] == list(
        zip(CLIPS, PROMPTS, strict=True)
    )
    assert rewards_of(lines) == approx(np.array([clip["rewards"] for clip in CLIPS.values()]), abs=1e-4)
    for loss_type, expected in EXPECTED["losses"].items():
        assert loss_of(rewards_of(lines), loss_type) == approx(wanted(expected), rel=1e-4)

    tool("evaluate", "--load", REFERENCE / "reward", *flags, "--output", tmp_path / "out", "--json", tmp_path / "json")
    for line, clip in zip(read_lines(tmp_path / "out"), CLIPS.values(), strict=True):
        assert {key: line[key] for key in clip["rewards_normalised"]} == approx(clip["rewards_normalised"], abs=5e-4)
    found = json.loads((tmp_path / "json").read_text())["dimensions"]
    expected = wanted(EXPECTED["accuracy"]["pairs_csv_without_ties"])
    assert [found[name]["accuracy"] for name in DIMENSIONS] == approx(expected, abs=1e-6)

    output = tool("score", "--load", REFERENCE / "reward_adapter", *flags, "--output", tmp_path / "adapter").output
    expected = np.array([clip["rewards_adapter"] for clip in CLIPS.values()])
    assert rewards_of(read_lines(tmp_path / "adapter")) == approx(expected, abs=1e-4) and "are raw" in output


@needs_upstream
@pytest.mark.parametrize(
    ("load", "choices", "expected"),
    [
        ("reward", {"native_positions": True}, [clip["rewards_if_mrope"] for clip in CLIPS.values()]),
        ("reward_adapter", {"reward_token": "last", "prompt_template_type": "simple"}, EXPECTED["pooling"]["last"]),
        (
            "reward_adapter",
            {"reward_token": "mean", "prompt_template_type": "simple"},
            wanted(EXPECTED["pooling"]["mean"]),
        ),
        ("reward_adapter", {"eval_dim": ["TA", "VQ"]}, [clip["rewards_adapter"][::-2] for clip in CLIPS.values()]),
    ],
    ids=["native-positions", "last", "mean", "reordered"],
)
def test_options(load, choices, expected):
    scorer = Scorer(REFERENCE / load, prompts=THEIR_PROMPTS, device="cpu", **choices)
    assert scorer([REFERENCE / name for name in CLIPS], PROMPTS, raw=True).numpy() == approx(
        np.array(expected), abs=1e-4
    )


def test_losses_on_fixed_rewards():
    case = EXPECTED["losses_on_fixed_rewards"]
    rewards = np.stack([case["rewards_A"], case["rewards_B"]], axis=1)
    for loss_type, expected in case["losses"].items():
        assert loss_of(rewards, loss_type) == approx(wanted(expected), rel=1e-5)


@pytest.mark.parametrize("name", ["plain", "equal_gaps", "no_human_ties", "invalid_labels"])
def test_accuracy(name):
    case = EXPECTED["accuracy"][name]
    labels = np.array([LABELS.get(label.lower(), UNLABELLED) for label in case["labels"]])
    found = accuracies(np.subtract(case["score_A"], case["score_B"]), labels)
    expected = [wanted(case)[key] for key in ("without_ties", "with_ties", "threshold")]
    assert [found[key] for key in ("accuracy", "accuracy_with_ties", "tie_threshold")] == approx(expected, abs=1e-6)


@needs_upstream
@pytest.mark.parametrize(
    ("processes", "more"), [(1, ("--num-workers", 1)), (2, ("--micro-batch-size", 1, "--recompute"))]
)
def test_training(tmp_path, processes, more):
    case = EXPECTED["training"]
    rates = [
        part
        for name in ("learning_rate", "vision_lr", "merger_lr", "special_token_lr")
        for part in (f"--{name}", case[name])
    ]
    flags = ("--prompts", THEIR_PROMPTS, "--train-iters", 3, "--clip-grad", 0, "--val-path", PAIRS, *rates, *more)
    output = train(tmp_path, *flags, load=REFERENCE / "reward", processes=processes).output
    rows, names = metrics(tmp_path), {"special_rows": "special_tokens", "lora": "llm"}
    losses = [*(row["loss"] for row in rows), metrics(tmp_path, "val_loss")[0]["val_loss"]]
    assert losses == approx(case["loss_after_0_1_2_3_steps"], abs=1e-4)
    assert rows[0]["grad_norm"] == approx(wanted(case["first_step_total_grad_norm"]), rel=1e-4)
    for part, norm in case["first_step_grad_norms"].items():
        assert rows[0][f"grad_norm/{names.get(part, part)}"] == approx(norm, rel=1e-4)
        assert re.search(f"{names.get(part, part)}: .*, {case['trainable_values'][part]:,} train", output)
    # The export holds its prompt and its merged adapters.
    rewards = Scorer(tmp_path, device="cpu")([REFERENCE / name for name in CLIPS], PROMPTS, raw=True)
    assert loss_of(rewards, "btt") == approx(losses[-1], abs=1e-4)
