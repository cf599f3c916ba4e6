"""The numbers that the original code gives on tests/reference/anole, through the real commands."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from pytest import approx
from safetensors.torch import load_file

from recipes.anole import generation
from recipes.anole.generate import load_model
from recipes.anole.layouts import open_source
from recipes.anole.vqgan import load_vqgan, read_pixels
from tests.anole.helpers import (
    EXPECTED,
    HUB,
    META,
    RECORDS,
    REFERENCE,
    generate,
    tool,
    train,
    write_fork,
    write_unshared,
)
from tests.cluster.helpers import checkpoint_tensors
from tests.launcher import metrics

pytestmark = pytest.mark.every_version

CPU = torch.device("cpu")
CASES = EXPECTED["generation"]


@pytest.fixture(params=["hub", "meta", "fork"])
def model(request, tmp_path):
    return write_fork(tmp_path / "fork") if request.param == "fork" else {"hub": HUB, "meta": META}[request.param]


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("mode", ["full", "head"])
def test_loss_and_gradients(tmp_path, model, mode, processes):
    more = ("--micro-batch-size", 1, "--recompute") if processes == 2 else ()
    train(tmp_path / "run", "--mode", mode, "--clip-grad", 0, *more, load=model, processes=processes)
    (row,), expected = metrics(tmp_path / "run"), EXPECTED["full" if mode == "full" else "head_only"]
    assert (row["loss"], row["grad_norm"]) == approx((expected["loss"], expected["grad_norm"]), rel=1e-5)
    assert (row["targets"], row["lr"]) == (expected["tokens"], 1e-5 if mode == "full" else 1e-3)

    saved = checkpoint_tensors(tmp_path / "run", 1)  # after one step, Adam's first moment is a tenth of the gradient
    if mode == "head":
        assert {key: tuple(tensor.shape) for key, tensor in saved.items()} == {
            f"{kind}/image_rows": (49, 32) for kind in ("weight", "exp_avg", "exp_avg_sq")
        }
        assert 10 * saved["exp_avg/image_rows"][-1].norm().item() == approx(expected["eoi_row_grad_norm"], rel=1e-4)
        assert "text_loss" not in row and row["image_loss"] == approx(row["loss"])
    else:
        norms = {key: 10 * saved[f"exp_avg/{key}"].norm().item() for key in expected["qk_norm_grad_norms"]}
        assert norms == approx(expected["qk_norm_grad_norms"], rel=1e-4)


def test_norms_that_are_not_shared_train_head_by_head(tmp_path):
    train(tmp_path / "run", load=write_unshared(tmp_path / "model"))
    expected = EXPECTED["full"]["grad_norm_per_head_qk_norm"]
    assert metrics(tmp_path / "run")[0]["grad_norm"] == approx(expected, rel=1e-5)


@pytest.mark.parametrize("processes", [1, 2])
def test_tokenize_writes_the_originals_file(tmp_path, model, processes):
    options = ("--data-path", REFERENCE / "raw.jsonl", "--output", tmp_path / "out.jsonl", "--batch-size", 3)
    tool("tokenize", "--load", model, *options, "--num-workers", processes - 1, processes=processes)
    assert [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()] == RECORDS


def test_the_vqgan_both_ways():
    expected, vqgan = load_file(REFERENCE / "vq_expected.safetensors"), load_vqgan(open_source(META), CPU, True)
    pixels = read_pixels(REFERENCE / "images/vq.png", 16)[None]
    assert torch.equal(pixels, expected["encoder_input"])
    torch.testing.assert_close(vqgan.latents(pixels), expected["latents"].flatten(2).mT, rtol=0, atol=1e-4)
    (codes,) = vqgan.encode(pixels)
    assert codes == EXPECTED["vq"]["codes"]
    torch.testing.assert_close(vqgan.pixels(vqgan.codebook[codes][None]), expected["decoder_output"], rtol=0, atol=1e-4)
    difference = np.asarray(vqgan.draw(codes)).astype(int) - np.asarray(Image.open(REFERENCE / "images/vq_decoded.png"))
    assert abs(difference).max() <= 1 and (difference != 0).mean() < 0.01


@pytest.mark.parametrize("case", CASES)
def test_greedy_generation(tmp_path, model, case):
    expected = CASES[case]
    segments = [
        {"type": "image", "content": str(REFERENCE / "images/1.png")},
        {"type": "text", "content": expected["prompt"]},
    ]
    (tmp_path / "input.json").write_text(json.dumps(segments))
    request = {
        "text_to_image": ("--prompt", expected["prompt"]),
        "image_and_text_to_image": ("--input", tmp_path / "input.json", "--image-only"),
        "interleaved": ("--prompt", expected["prompt"], "--interleaved", "--max-seq-len", expected.get("max_seq_len")),
    }[case]
    (result,) = generate(tmp_path / "out", *request, "--greedy", "--vqgan", META / "tokenizer", load=model)
    assert (result["prompt_ids"], result["output_ids"]) == (expected["prompt_ids"], expected["output_ids"])

    assert [one["type"] for one in result["segments"]] == (
        ["text", "image", "text"] if case == "interleaved" else ["image"]
    )
    codes = [id_ - 4 for id_ in expected["output_ids"] if 4 <= id_ <= 51]
    (picture,) = (tmp_path / "out").glob("*.png")
    assert np.array_equal(Image.open(picture), load_vqgan(open_source(META), CPU, True).draw(codes))


@pytest.mark.parametrize("case", ["text_to_image", "image_and_text_to_image"])
def test_the_first_code_is_drawn_from_the_originals_distribution(monkeypatch, case):
    seen, sample = [], generation.sample
    monkeypatch.setattr(generation, "sample", lambda *arguments: seen.append(arguments) or sample(*arguments))
    generation.Generator(load_model(open_source(HUB), CPU), generation.Sampling()).images(
        [CASES[case]["prompt_ids"]], [0]
    )
    logits, _, temperature, top_p = seen[0]
    evenly = (torch.arange(20000)[:, None] + 0.5) / 20000
    ids, counts = sample(logits.expand(20000, -1), evenly, temperature, top_p).unique(return_counts=True)
    shares = {str(id_ + 4): count / 20000 for id_, count in zip(ids.tolist(), counts.tolist(), strict=True)}
    assert shares == approx(CASES[case]["first_step_probabilities"], abs=2e-4)
