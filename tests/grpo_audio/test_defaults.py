"""All rows are read, their questions shown and texts compared as texts. The original's rules are behind flags."""

import json
import os
from functools import partial

import pytest

import train_grpo
from common.command_line import parse_flags
from common.errors import UserError
from recipes.grpo_audio.questions import SPOKEN, parse_question
from recipes.grpo_audio.rewards import accuracy
from tests.grpo_audio.helpers import MODEL, REFERENCE, SCRIPT, train
from tests.launcher import ROOT, launch
from tests.ming.helpers import write_records
from tests.onegen.helpers import read_lines
from tests.released.freeze import unpack
from train_grpo_audio import Config

CLIP = {"audio_path": str(REFERENCE / "audio/spoken0.wav")}
BOMBER = CLIP | {"question": "Which aircraft is it?", "solution": "B-52 bomber", "response": "B-52 bomber"}


@pytest.mark.parametrize("stage", ["grpo", "sft"])
def test_every_row_is_read(opened, tmp_path, stage):
    path = write_records(tmp_path / "d.jsonl", [BOMBER] * 1001)
    assert len(opened("--data-path", path, "--stage", stage, "--safe-data-file", "none")[0].data.rows) == 1001


@pytest.mark.parametrize(
    ("row", "stem"),
    [
        *(({key: "Who?"}, "Who?") for key in ("question", "question_text", "prompt", "instruction", "query")),
        ({"prompt": "How many?", "solution": 3}, "How many?"),
        ({"question": "Who?", "dataset_name": "safety"}, "Who?"),
        ({"prompt": "A transcript.", "dataset_name": "gsm8k"}, SPOKEN),
        ({"question": " "}, SPOKEN),
    ],
)
def test_a_written_question_is_shown(row, stem):
    assert parse_question(CLIP | row, [REFERENCE]).stem == stem
    assert parse_question(CLIP | row, [REFERENCE], original_prompts=True).stem == SPOKEN


def test_messages_are_not_dropped():
    with pytest.raises(UserError, match="give --conversations"):
        parse_question(CLIP | {"messages": [{"role": "user", "content": "Who?"}]}, [REFERENCE])


@pytest.mark.parametrize(
    ("solution", "right", "wrong"),
    [
        ("B-52 bomber", "B-52 bomber", "52 cats"),
        ("3:30", "3:30", "4:30"),
        ("1990-1995", "1990-1995", "1995"),
        ("5 dogs", "5 dogs", "5 cats"),
        (r"3\pi", r"3\pi", "3"),
        ("a dog", "a dog", "a cat"),
        (["R2-D2", "Artoo"], "R2-D2", "2"),
        (18, "18.0", "19"),
        ("$1,200.", "1200", "1"),
        ("<answer>1/2</answer>", "50%", "2"),
        ("9 + 9 = 18\n#### 18", "It is 18.", "9"),
        ("Add 3. The final answer is: 18", "18", "3"),
        (r"So \boxed{\frac{1}{4}} of 8.", "0.25", "8"),
    ],
)
def test_only_a_number_is_compared_as_a_number(solution, right, wrong):
    question = parse_question(CLIP | {"solution": solution}, [REFERENCE])
    assert [accuracy(f"<answer>{answer}</answer>", question) for answer in (right, wrong)] == [1, 0]


@pytest.mark.parametrize("is_original", [False, True])
def test_the_script_and_evaluate_follow_the_flags(tmp_path, maker, is_original):
    flags = ("--data-path", write_records(tmp_path / "d.jsonl", [BOMBER]))
    flags += ("--original-prompts", is_original, "--original-rewards", is_original)
    answers = [{"ids": maker.response_ids(text)[:-1]} for text in ("52 cats", "B-52 bomber")]
    replay = write_records(tmp_path / "r.jsonl", [{"step": 1, "source": "task", "row": 0, "completions": answers}])
    train(tmp_path / "run", *flags, "--replay", replay)
    (group,) = read_lines(tmp_path / "run/completions.jsonl")
    assert [one["rewards"]["accuracy"] for one in group["completions"]] == [is_original, 1]
    assert ("Which aircraft" in train(tmp_path / "other", *flags, "--check").output) != is_original

    flags += ("--load", MODEL, "--max-completion-length", 2, "--output", tmp_path / "a.jsonl")
    output = launch("recipes.grpo_audio.evaluate", *flags).output
    assert ("accuracy/gsm8k" if is_original else "accuracy/text") in output
    assert ("`question`" in output) == is_original  # among the keys that are not used


def test_a_released_run_keeps_the_originals_rules(tmp_path):
    _, expected = unpack(ROOT / "tests/released/50b4fdd/grpo_audio.tar.xz", tmp_path)
    launch(SCRIPT, *expected["flags"], "--stop-after", 4, probe=partial(os.chdir, tmp_path))
    flags = json.loads((tmp_path / "run/run.json").read_text())["flags"]
    assert flags["original_prompts"] and flags["original_rewards"]


@pytest.mark.parametrize(
    ("flags", "former"),
    [
        (("--stage", "sft", "--safe-data-file", "none"), ("--dataset-num", 500)),
        pytest.param(
            ("--loss-type", "dr_grpo", "--perturb-train", "--safety-mixture", 0.5, "--max-completion-length", 2),
            ("--dataset-num", 1000, "--scale-rewards", "group", "--rho", 0),
            marks=pytest.mark.ci,
        ),
    ],
)
def test_a_run_keeps_the_former_defaults_that_it_began_with(tmp_path, flags, former):
    path = write_records(tmp_path / "d.jsonl", [BOMBER] * 1001)
    flags = ("--data-path", path, *flags, *(() if "--safe-data-file" in flags else ("--safe-data-file", path)))
    train(tmp_path / "run", *flags, *former, "--max-steps", 2, "--stop-after", 1)
    assert "Resuming after step 1" in train(tmp_path / "run", *flags, "--max-steps", 2).output


def test_a_flag_brings_the_defaults_that_it_needs(tmp_path):
    flags = ["--load", "m", "--data-path", "d", "--save", str(tmp_path), "--loss-type", "dr_grpo"]
    audio = parse_flags(Config, args=[*flags, "--perturb-train", "--safety-mixture", "0.5"])
    assert (audio.scale_rewards, audio.radius) == ("none", 0.1)
    assert parse_flags(train_grpo.Config, args=[*flags, "--reward", "exact"]).scale_rewards == "none"
