"""An export's adapter/ loads in peft by its folder alone."""

import pytest
import torch
from peft import AutoPeftModel

from tests.cases import CASES


@pytest.mark.parametrize("recipe", ["anole", "grpo_audio"])
def test_peft_finds_the_base_model_and_merges_to_the_export(tmp_path, recipe):
    job, run = CASES[recipe](tmp_path), tmp_path / "run"
    job.run(run, "--lora-rank", 2, "--train-iters", 2, "--lr", 1e-2)
    merged = AutoPeftModel.from_pretrained(str(run / "adapter")).merge_and_unload()
    before, exported = (type(merged).from_pretrained(folder).state_dict() for folder in (job.model, run))
    assert any(not torch.equal(before[key], exported[key]) for key in exported)
    torch.testing.assert_close(merged.state_dict(), exported)
