"""The numbers that the original code gives on tests/reference/ming."""

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file

from recipes.shared.vlm.batch import pack
from recipes.shared.vlm.chat import Sample
from tests.launcher import metrics, python
from tests.ming.helpers import EXPECTED, RECORDS, REFERENCE, SCRIPT, encode, flags, load, train

pytestmark = pytest.mark.every_version

TOLERANCE = EXPECTED["tolerance"]
GROUP_NAMES = {"attention.dense": "dense", "mlp.gate": "gate"}
THREE_STEPS = ("--original-media", "--train-iters", 3, "--val-path", REFERENCE / "data.json")


def assert_first_step(run, case):
    row, expected = metrics(run)[0], EXPECTED[case]
    assert row["targets"] == expected["num_supervised"]
    assert row["loss"] == approx(expected["mean_loss"], rel=TOLERANCE["loss_rtol"])
    assert row["grad_norm"] == approx(expected["grad_norm"], rel=TOLERANCE["grad_norm_rtol"])
    for group, norm in expected.get("grad_norm_by_group", {}).items():
        if group != "audio_gate":  # never loaded; the export tests show that it stays as it was
            assert row[f"grad_norm/{GROUP_NAMES.get(group, group)}"] == approx(norm, rel=TOLERANCE["grad_norm_rtol"])


def assert_three_steps(run):
    assert_first_step(run, "corrected")
    for row, expected in zip(metrics(run), EXPECTED["training"]["steps"], strict=True):
        assert {key: row[key] for key in expected} == approx(expected, rel=TOLERANCE["training_rtol"])
    (validation,) = metrics(run, "val_loss")
    after = EXPECTED["training"]["mean_loss_after"]
    assert validation == approx({"step": 3, "val_loss": after}, rel=TOLERANCE["training_rtol"])


@pytest.mark.parametrize("recompute", ["false", "true"])
@pytest.mark.parametrize("micro_batch", [1, pytest.param(2, marks=pytest.mark.long), 4])
@pytest.mark.parametrize("processes", [1, 2, pytest.param(3, marks=pytest.mark.ci)])
def test_three_steps_on_any_layout(tmp_path, processes, micro_batch, recompute):
    train(tmp_path, *THREE_STEPS, "--micro-batch-size", micro_batch, "--recompute", recompute, processes=processes)
    assert_three_steps(tmp_path)


@pytest.mark.parametrize(
    ("processes", "more"),
    [(1, ["--recompute"]), (2, ["--micro-batch-tokens", 100]), (3, ["--micro-batch-size", 1, "--recompute"])],
)
def test_last_turn_only(tmp_path, processes, more):
    # At a rate of 0, validation sees the weights that the step saw.
    more = ["--original-media", "--val-path", REFERENCE / "data.json", *more]
    train(tmp_path, "--last-turn-only", "--lr", 0, *more, processes=processes)
    assert_first_step(tmp_path, "corrected_last_turn_only")
    expected = EXPECTED["corrected_last_turn_only"]["mean_loss"]
    assert metrics(tmp_path, "val_loss")[0]["val_loss"] == approx(expected, rel=TOLERANCE["loss_rtol"])


@pytest.mark.ci
def test_under_torchrun_with_workers_and_the_originals_flags(tmp_path):
    original = ("--processor_path", REFERENCE / "model", "--seq_length", 2048, "--no-shuffle", "--trust-remote-code")
    arguments = flags(tmp_path, *THREE_STEPS, *original, "--num-workers", 2, "--deterministic", "--val-split", "record")
    python("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, SCRIPT, *arguments)
    assert_three_steps(tmp_path)


def test_bf16_loss(tmp_path):
    train(tmp_path, "--original-media", "--precision", "bf16", processes=2)
    loss = metrics(tmp_path)[0]["loss"]
    assert loss == approx(EXPECTED["corrected"]["mean_loss"], rel=0.02)
    assert loss != approx(EXPECTED["corrected"]["mean_loss"], rel=1e-6)


@pytest.mark.parametrize("case", ["corrected", "corrected_last_turn_only"])
def test_ids_labels_and_grids(case):
    _, chat = load()
    for record, expected in zip(RECORDS, EXPECTED[case]["samples"], strict=True):
        sample = encode(chat, record, last_turn_only=case != "corrected")
        assert sample.ids == expected["input_ids"]
        assert [id_ if on else -100 for id_, on in zip(sample.ids, sample.is_target, strict=True)] == expected["labels"]
        images = pack([sample], chat, run_tower=False).images
        assert (images["grid_thw"].tolist() if images else []) == expected["image_grid_thw"]


def test_intermediates():
    model, chat = load(original=True)
    expected = load_file(REFERENCE / "expected.safetensors")
    actual = {}
    for record, about in zip(RECORDS, EXPECTED["corrected"]["samples"], strict=True):
        batch, name = pack([encode(chat, record)], chat, run_tower=False), about["name"]
        actual |= {f"{name}.position_ids": batch.position_ids, f"{name}.logits": model.logits(batch)}
        if batch.images:
            actual[f"{name}.pixel_values"] = batch.images["hidden_states"]
            actual[f"{name}.pixel_row_means"] = batch.images["hidden_states"].mean(1)
            actual[f"{name}.vit_output"] = model.vision(**batch.images).pooler_output
            actual[f"{name}.image_embeds"] = model.encode_images(batch.images)[0]
    for key, tensor in expected.items():
        atol = TOLERANCE.get(f"{key.partition('.')[2]}_atol", 1e-5)
        torch.testing.assert_close(actual[key], tensor, rtol=0, atol=atol, check_dtype=False)


def test_the_model_alone_on_the_originals_faulty_labels():
    model, chat = load(original=True)
    model.model.requires_grad_(True)
    expected = EXPECTED["as_original"]
    samples = [
        Sample(about["input_ids"], [label != -100 for label in about["labels"]], encode(chat, record).images)
        for record, about in zip(RECORDS, expected["samples"], strict=True)
    ]
    loss = -model(pack(samples, chat, run_tower=False)).log_probs.mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.model.parameters()])
    assert loss.item() == approx(expected["mean_loss"], rel=TOLERANCE["loss_rtol"])
    assert norm.item() == approx(expected["grad_norm"], rel=TOLERANCE["grad_norm_rtol"])
