"""`pytest -m accelerator`: the GPU or NPU that is present, in bf16, against the CPU in float32.

Each test also has a `cpu` form, outside the marker, which keeps the test itself honest.
"""

import numpy as np
import pytest
import torch
from pytest import approx

from common.attention import SharedKeys, packed_attention, sample_boundaries
from recipes.anole.generate import load_model
from recipes.anole.generation import Generator, Sampling
from recipes.anole.layouts import open_source
from recipes.anole.rows import Row, RowMaker
from recipes.ming.experts import routed_experts
from tests.anole.helpers import HUB
from tests.cases import CASES
from tests.cluster.helpers import checkpoint_tensors
from tests.launcher import launch, metrics, python

PRESENT = torch.accelerator.current_accelerator(check_available=True)
NEEDS_ONE = pytest.mark.skipif(
    PRESENT is None or PRESENT.type not in ("cuda", "npu"), reason="no GPU or NPU is present"
)


@pytest.fixture(params=["cpu", pytest.param("accelerator", marks=[pytest.mark.accelerator, NEEDS_ONE])])
def device(request):
    torch.manual_seed(0)
    return torch.device("cpu") if request.param == "cpu" else PRESENT


def assert_agrees_with_the_cpu(function, inputs, device):
    """The output and every gradient, from the same inputs."""
    results = []
    for place, dtype in (("cpu", torch.float32), (device, torch.bfloat16)):
        leaves = [x.bfloat16().to(place, dtype).requires_grad_() for x in inputs]
        output = function(*leaves)
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
        results.append([x.float().cpu() for x in (output, *torch.autograd.grad(output, leaves, upstream))])
    for expected, found in zip(*results, strict=True):
        assert (found - expected).norm() < 0.03 * expected.norm()
    return results[1]


@pytest.mark.parametrize(
    ("heads", "size", "options"),
    [((4, 2, 2), 128, {}), ((2, 2, 2), 80, {"is_causal": False}), ((4, 1, 1), 64, {"sliding_window": 16})],
    ids=["decoder", "tower", "window"],
)
def test_attention(device, heads, size, options):
    lengths = [1, 300, 17, 2, 129]

    def attend(query, key, value):
        packing = {"cu_seq_lens_q": sample_boundaries(lengths).to(query.device), "max_length_q": max(lengths)}
        return packed_attention(None, query, key, value, **packing, **options)[0]

    assert_agrees_with_the_cpu(attend, [torch.randn(1, count, sum(lengths), size) for count in heads], device)


def test_attention_over_a_shared_prefix(device):
    rows = torch.cat([torch.arange(*ends) for ends in ((0, 200), (0, 200), (200, 203), (0, 200), (203, 343))])

    def attend(query, key, value):
        boundaries, key_boundaries = (
            sample_boundaries(some).to(query.device) for some in ([200, 3, 140], [200, 203, 340])
        )
        shared = SharedKeys(rows.to(query.device), key_boundaries, 340)
        return packed_attention(
            None, query, key, value, cu_seq_lens_q=boundaries, max_length_q=200, shared_keys=shared
        )[0]

    assert_agrees_with_the_cpu(attend, [torch.randn(1, 2, 343, 128) for _ in range(3)], device)


@pytest.mark.parametrize("inner", [64, 12], ids=["grouped", "any-width"])
def test_experts(device, inner):
    choices = torch.stack([torch.randperm(7)[:3] for _ in range(203)])  # expert 7 is idle
    inputs = [
        torch.randn(203, 128),
        torch.rand(203, 3),
        torch.randn(8, 2 * inner, 128) / 11,
        torch.randn(8, 128, inner),
    ]
    *_, gate_up_gradient, down_gradient = assert_agrees_with_the_cpu(
        lambda x, weights, gate_up, down: routed_experts(x, choices.to(x.device), weights, gate_up, down),
        inputs,
        device,
    )
    assert not gate_up_gradient[7].any() and not down_gradient[7].any()


@pytest.mark.parametrize("recipe", CASES)
def test_steps_save_and_resume(device, recipe, tmp_path):
    job = CASES[recipe](tmp_path)
    job.run(tmp_path / "cpu", "--train-iters", 4)
    flags = job.flags(tmp_path / "run", "--train-iters", 4, "--precision", "bf16", "--num-workers", 1)
    if job.is_sampled:  # bf16 would change some draws
        flags += ["--replay", tmp_path / "cpu/completions.jsonl"]
    start = launch if device.type == "cpu" else python  # `launch` hides the accelerator
    start(job.script, *flags, "--stop-after", 2)
    assert "Resuming after step 2" in start(job.script, *flags).output

    for found, expected in zip(metrics(tmp_path / "run"), metrics(tmp_path / "cpu"), strict=True):
        assert found["loss"] == approx(expected["loss"], rel=0.01, abs=0.003)
        assert found["grad_norm"] == approx(expected["grad_norm"], rel=0.1)  # bf16 flips some routing
    # Had the resume lost Adam's state, the second moments would hold two steps instead of four.
    squares = [
        sum(
            tensor.sum()
            for key, tensor in checkpoint_tensors(tmp_path / run, 4).items()
            if key.startswith("exp_avg_sq")
        )
        for run in ("run", "cpu")
    ]
    assert squares[0].item() == approx(squares[1].item(), rel=0.1)


def test_cached_decoding_agrees_with_a_whole_pass(device):
    """On CUDA the steps are a graph. Each token must be one that the CPU finds likeliest, or nearly."""
    source, prompts = open_source(HUB), [[0, 100, 101], [0, *range(100, 120)]]
    options = Sampling(greedy=True, repetition_penalty=1.0, max_seq_len=30)
    texts = Generator(load_model(source, device, "bf16"), options).texts(prompts, [0, 1])
    model, maker = load_model(source, torch.device("cpu")), RowMaker(source.vocabulary, "original", 100)
    assert max(map(len, texts)) > 16
    for prompt, text in zip(prompts, texts, strict=True):
        for count, id_ in enumerate(text):
            rows = [np.array([*prompt, *text[:count], last]) for last in (id_, *source.vocabulary.text_ids)]
            log_probs = model(maker.pack([Row(ids, np.arange(len(ids)) == len(ids) - 1) for ids in rows]))
            assert log_probs[0] > log_probs.max() - 0.15
