"""The reference checkpoints under a prompt of our own, against transformers and peft on one clip at a time.

test_reference.py checks the same against the original's numbers, but only where the original's prompt is at hand.
"""

import csv
import json
import math
import re
import shutil

import av
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from packaging.version import Version
from peft import LoraConfig, inject_adapter_in_model
from pytest import approx
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from recipes.video_reward.prompts import build_template
from recipes.video_reward.scorer import Scorer
from tests.launcher import launch, metrics
from tests.onegen.helpers import read_lines
from tests.video_reward.helpers import DIMENSIONS, EXPECTED, MODEL, PAIRS, REFERENCE, tool, train

TEMPLATES = {
    "simple": 'Rate the {dimension_name} of "{text_prompt}".',
    "video_score": "{dimension_name} is {dimension_description}. {text_prompt} Again: {text_prompt}",
    "detailed": "\nLook, move, match. \n{text_prompt}\n",
    "detailed_special": "\nLook: <|VQ_reward|> \nMove: <|MQ_reward|>\n{text_prompt}\nMatch: <|TA_reward|>\n",
}
DESCRIPTIONS = {"VQ": ["look", "how sharp it is"], "MQ": ["motion", "how smooth it is"], "TA": ["match", "how apt"]}
SIMPLE = 'Rate the overall performance(look, motion, match) of "{text_prompt}".'
TOKENS = [f"<|{name}_reward|>" for name in DIMENSIONS]
MOST_PIXELS = 10000
FEWEST_PIXELS = MOST_PIXELS // 2

ROWS = list(csv.DictReader(PAIRS.read_text().splitlines()))
CLIPS = [REFERENCE / name for name in EXPECTED["clips"]]
PROMPTS = [row["prompt"] for row in ROWS for _ in "AB"]
LABELS = [[row[name] for name in DIMENSIONS] for row in ROWS]
MEAN, STD = np.array([0.4, -0.6, 1.1]), np.array([1.7, 0.8, 2.3])  # in reward/model_config.json
RATES = {"llm": 2e-3, "head": 2e-3, "vision": 3e-4, "merger": 1e-3, "special_tokens": 2e-2}


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    file = tmp_path_factory.mktemp("prompts") / "prompts.json"
    dimensions = {key: {"name": name, "description": text} for key, (name, text) in DESCRIPTIONS.items()}
    file.write_text(json.dumps({"templates": TEMPLATES, "dimensions": dimensions}))
    return file


@pytest.fixture(scope="module")
def flags(prompts):
    return "--prompts", prompts, "--max-frame-pixels", MOST_PIXELS


def frames_of(name):
    with av.open(str(REFERENCE / name)) as container:
        every_frame = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    frames = torch.from_numpy(every_frame[EXPECTED["clips"][name]["frame_indices"]]).permute(0, 3, 1, 2)
    size = smart_resize(*frames.shape[2:], 28, FEWEST_PIXELS, MOST_PIXELS)
    return F.interpolate(frames.float(), size, mode="bicubic", antialias=True).clamp(0, 255).round().byte()


def stored_tensors(checkpoint):
    """Under the names that they have in transformers' base model, once peft has adapted it."""
    folder = REFERENCE / checkpoint / "checkpoint-120"
    if checkpoint == "reward":
        tensors = torch.load(folder / "model.pth")
    else:
        tensors = torch.load(folder / "non_lora_state_dict.pth") | load_file(folder / "adapter_model.safetensors")
    renamed = {}
    for key, tensor in tensors.items():
        name = re.sub(r"^model\.", "language_model.", key.removeprefix("base_model.model."))
        renamed[re.sub(r"(lora_[AB])\.weight", r"\1.default.weight", name)] = tensor
    return renamed


class Stock:
    """One of the original's checkpoints, with no packing and no merged adapters."""

    def __init__(self, checkpoint, template=TEMPLATES["detailed_special"]):
        processor = AutoProcessor.from_pretrained(MODEL)
        processor.tokenizer.add_tokens(TOKENS, special_tokens=True)
        self.token_ids = processor.tokenizer.convert_tokens_to_ids(TOKENS)
        self.inputs = []
        for name, prompt in zip(EXPECTED["clips"], PROMPTS, strict=True):
            content = [{"type": "video"}, {"type": "text", "text": template.replace("{text_prompt}", prompt)}]
            text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
            options = {"do_sample_frames": False, "do_resize": False, "return_tensors": "pt"}
            self.inputs.append(processor(text=[text], videos=[frames_of(name)], **options))

        whole = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
        whole.resize_token_embeddings(len(processor.tokenizer))
        lora = LoraConfig(r=4, lora_alpha=8, target_modules=r"language_model\..*_proj")
        self.model = inject_adapter_in_model(lora, whole.model)
        tensors = stored_tensors(checkpoint)
        tensors.pop("lm_head.weight", None)
        self.head = tensors.pop("rm_head.weight")
        assert not self.model.load_state_dict(tensors, strict=False).unexpected_keys

    def rewards(self, pooling="special", native_positions=False):
        """(clips, dimensions)"""
        rewards = []
        for inputs in self.inputs:
            ids = inputs["input_ids"][0].tolist()
            positions = None if native_positions else torch.arange(len(ids)).expand(3, 1, -1)
            hidden = self.model(**inputs, position_ids=positions, use_cache=False).last_hidden_state[0]
            outputs = hidden @ self.head.expand(3, -1).T  # (tokens, dimensions)
            if pooling == "special":
                rewards.append(outputs[[ids.index(id_) for id_ in self.token_ids], [0, 1, 2]])
            else:
                rewards.append(outputs[-1] if pooling == "last" else outputs.mean(0))
        return torch.stack(rewards)


@torch.no_grad()
def stock_rewards(checkpoint, template=TEMPLATES["detailed_special"], **options):
    return Stock(checkpoint, template).rewards(**options).numpy()


def rao_kupper_loss(rewards):
    """From the probabilities of a win and of a tie. The one cell without a label counts in the mean."""
    total = 0
    for (of_a, of_b), labels in zip(rewards.exp().view(4, 2, 3), LABELS, strict=True):
        for a, b, label in zip(of_a, of_b, labels, strict=True):
            chances = {"A": a / (a + 5 * b), "B": b / (b + 5 * a)}
            chances["same"] = 1 - chances["A"] - chances["B"]
            total = total - (chances[label].log() if label in chances else 0)
    return total / 12


def accuracies_by_trial(rewards):
    """For each dimension: without ties, and with them at the best of all thresholds."""
    results = []
    for gaps, labels in zip((rewards[::2] - rewards[1::2]).T, zip(*LABELS, strict=True), strict=True):
        cases = [(gap, label) for gap, label in zip(gaps, labels, strict=True) if label != "invalid"]
        wins = [(gap, label) for gap, label in cases if label != "same"]
        results.append([share_right(wins, 0), max(share_right(cases, limit) for limit in (0, *abs(gaps)))])
    return np.array(results)


def share_right(cases, threshold):
    return np.mean([label == ("A" if gap > threshold else "B" if gap < -threshold else "same") for gap, label in cases])


def scores_in(file):
    return np.array([[line[name] for name in DIMENSIONS] for line in read_lines(file)])


def test_templates_from_json_and_from_python_that_is_not_run(prompts, tmp_path):
    names = ["SIMPLE_PROMPT", "VIDEOSCORE_QUERY_PROMPT", "DETAILED_PROMPT", "DETAILED_PROMPT_WITH_SPECIAL_TOKEN"]
    lines = [f'{name} = """{text}"""' for name, text in zip(names, TEMPLATES.values(), strict=True)]
    source = "\n".join(["raise SystemExit", *lines, f"DIMENSION_DESCRIPTIONS = {DESCRIPTIONS}"])
    (tmp_path / "prompt_template.py").write_text(source, newline="\r\n")
    several = "overall performance(match, look) is the overall performance of the video. "
    for file in (prompts, tmp_path / "prompt_template.py"):
        assert build_template("none", DIMENSIONS, file) == ["", ""]
        assert build_template("simple", ["MQ"], file) == ['Rate the motion of "', '".']
        assert build_template("video_score", ["VQ"], file) == ["look is how sharp it is. ", " Again: ", ""]
        assert build_template("video_score", ["TA", "VQ"], file) == [several, " Again: ", ""]
        for kind in ("detailed", "detailed_special"):
            assert build_template(kind, DIMENSIONS, file) == TEMPLATES[kind].split("{text_prompt}")

    own_wording = {"several_dimensions": {"name": "all of {names}", "separator": " & ", "description": "everything"}}
    (file := tmp_path / "prompts.json").write_text(json.dumps(json.loads(prompts.read_text()) | own_wording))
    assert build_template("video_score", ["VQ", "MQ"], file)[0] == "all of look & motion is everything. "


def test_scores_and_accuracy_through_the_commands(flags, tmp_path):
    flags, rewards = (*flags, "--data-path", PAIRS), stock_rewards("reward")
    tool("score", "--load", REFERENCE / "reward", *flags, "--output", tmp_path / "raw", "--raw", processes=2)
    lines = read_lines(tmp_path / "raw")
    assert [REFERENCE / line["path"] for line in lines] == CLIPS
    assert [line["prompt"] for line in lines] == PROMPTS
    assert scores_in(tmp_path / "raw") == approx(rewards, abs=1e-4)

    tool("evaluate", "--load", REFERENCE / "reward", *flags, "--output", tmp_path / "out", "--json", tmp_path / "json")
    normalised = (rewards - MEAN) / STD
    assert scores_in(tmp_path / "out") == approx(normalised, abs=2e-4)
    assert [line["Overall"] for line in read_lines(tmp_path / "out")] == approx(normalised.sum(1), abs=5e-4)
    found = json.loads((tmp_path / "json").read_text())["dimensions"]
    found = [[found[name]["accuracy"], found[name]["accuracy_with_ties"]] for name in DIMENSIONS]
    assert np.array(found) == approx(accuracies_by_trial(rewards))

    output = tool("score", "--load", REFERENCE / "reward_adapter", *flags, "--output", tmp_path / "adapter").output
    assert scores_in(tmp_path / "adapter") == approx(stock_rewards("reward_adapter"), abs=1e-4)
    assert "are raw" in output


def test_evaluate_does_not_reuse_the_scores_of_other_weights(flags, tmp_path):
    folder = shutil.copytree(REFERENCE / "reward", tmp_path / "reward")
    flags = (*flags, "--load", folder, "--base-model", MODEL, "--data-path", PAIRS, "--json", tmp_path / "json")

    def accuracies():
        tool("evaluate", *flags)
        found = json.loads((tmp_path / "json").read_text())["dimensions"]
        return np.array([found[name]["accuracy"] for name in DIMENSIONS])

    before = accuracies()
    tensors = torch.load(folder / "checkpoint-120/model.pth")
    tensors["base_model.model.rm_head.weight"] *= -1  # turns every verdict round
    torch.save(tensors, folder / "checkpoint-120/model.pth")
    assert accuracies() == approx(1 - before)


def raw_scores(checkpoint, prompts, **choices):
    scorer = Scorer(REFERENCE / checkpoint, prompts=prompts, max_frame_pixels=MOST_PIXELS, device="cpu", **choices)
    return scorer(CLIPS, PROMPTS, raw=True).numpy()


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_pooling(prompts, pooling):
    found = raw_scores("reward_adapter", prompts, reward_token=pooling, prompt_template_type="simple")
    assert found == approx(stock_rewards("reward_adapter", SIMPLE, pooling=pooling), abs=1e-4)


@pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="its video positions differ in older releases"
)
def test_native_positions(prompts):
    found = raw_scores("reward", prompts, native_positions=True)
    assert found == approx(stock_rewards("reward", native_positions=True), abs=1e-4)


def test_reordered_dimensions_keep_their_tokens_and_rows(prompts):
    found = raw_scores("reward_adapter", prompts, eval_dim=["TA", "VQ"])
    assert found == approx(stock_rewards("reward_adapter")[:, [2, 0]], abs=1e-4)


@pytest.fixture(scope="module")
def stock_training():
    """Three steps: each one's metrics, the count of trained values in each part, and the rewards afterwards."""
    stock = Stock("reward")
    named = dict(stock.model.named_parameters())
    parts = {
        "llm": [one for name, one in named.items() if ".lora_" in name],
        "head": [stock.head],
        "vision": [one for name, one in named.items() if name.startswith(("visual.blocks", "visual.patch_embed"))],
        "merger": [one for name, one in named.items() if name.startswith("visual.merger")],
        "special_tokens": [table := named["language_model.embed_tokens.weight"]],
    }
    groups = [{"params": [one.requires_grad_() for one in parts[part]], "lr": rate} for part, rate in RATES.items()]
    optimizer, rows = torch.optim.AdamW(groups, weight_decay=0), []
    for _ in range(3):
        loss = rao_kupper_loss(stock.rewards().double())
        loss.backward()
        table.grad[: min(stock.token_ids)] = 0  # only the reward tokens' rows train
        norms = {
            f"grad_norm/{part}": torch.nn.utils.get_total_norm([one.grad for one in some]).item()
            for part, some in parts.items()
        }
        rows.append({"loss": loss.item(), "grad_norm": math.hypot(*norms.values()), **norms})
        optimizer.step()
        optimizer.zero_grad()
    counts = {part: sum(one.numel() for one in some) for part, some in parts.items()}
    return rows, counts | {"special_tokens": table[stock.token_ids].numel()}, stock.rewards().detach().double()


@pytest.mark.parametrize(
    ("processes", "more"), [(1, ("--num-workers", 1)), (2, ("--micro-batch-size", 1, "--recompute"))]
)
def test_training(flags, stock_training, tmp_path, processes, more):
    run, (rows, counts, rewards) = tmp_path / "run", stock_training
    flags += ("--lr", RATES["llm"], "--vision-lr", RATES["vision"], "--merger-lr", RATES["merger"])
    flags += ("--special-token-lr", RATES["special_tokens"], "--train-iters", 3, "--clip-grad", 0, "--val-path", PAIRS)
    output = train(run, *flags, *more, load=REFERENCE / "reward", processes=processes).output
    for row, expected in zip(metrics(run), rows, strict=True):
        assert {key: row[key] for key in expected} == approx(expected, rel=1e-3)
    for part, count in counts.items():
        assert re.search(f"{part}: .*, {count:,} train", output)

    (validation,) = metrics(run, "val_loss")
    assert validation["val_loss"] == approx(rao_kupper_loss(rewards).item(), rel=1e-3)
    means = accuracies_by_trial(rewards.numpy()).mean(0)
    assert [validation["val_accuracy"], validation["val_accuracy_with_ties"]] == approx(means)

    # Both exports hold the prompt, the merged adapters and the last validation's constants.
    launch("recipes.video_reward.export", run / "checkpoints/step-3", "--save", tmp_path / "export")
    normalised = (rewards - rewards.mean(0)) / rewards.std(0, correction=0)
    for folder in (run, tmp_path / "export"):
        assert Scorer(folder, device="cpu")(CLIPS, PROMPTS).numpy() == approx(normalised.numpy(), abs=1e-3)
