"""The rehearsal fails for each kind of fault that it is there to find."""

import re

import pytest
import torch

from tests.launcher import launch

pytestmark = [pytest.mark.cuda_rehearsal, pytest.mark.slow]

COMPLAINTS = {
    "graph_break": "Unsupported: Failed to trace builtin operator",
    "host_sync": "a host sync in a block",
    "sync_between_blocks": "a host sync: aten.index",
    "cpu_tensor": "a CPU tensor in a block",
    "length_guard": "Block compiles again at 700 tokens",
    "view": "2 graphs were compiled",
    "no_gradient": "no gradient reaches ['blocks.0.experts', 'blocks.1.experts']",
    "flash_type": "flash attention needs bf16",
    "flash_boundaries": "flash attention needs int32 boundaries",
    "grouped_strides": "16 bytes",
    "grouped_type": "Expected inputs of BF16 type" if torch.__version__ < "2.12" else "to be BFloat16",
    "recomputed_attention": "a backward graph recomputes",
    "index_of_zero": "copies a gradient to undo an index of 0",
    "too_much_shared_memory": "needs more shared memory",
    "decoding_sync": "the decoding step was not captured",
    "decoding_copy": "the decoding step was not captured",
}


@pytest.mark.parametrize("fault", COMPLAINTS)
def test_a_planted_fault_is_found(fault):
    result = launch("tests.cuda_rehearsal.planted", fault, check=False)
    assert any(result.codes) and COMPLAINTS[fault].lower() in result.output.lower(), result.output


@pytest.mark.parametrize("fault", ["none", "decoding_none"])
def test_the_same_model_passes_without_one(fault):
    assert "The rehearsal passed." in launch("tests.cuda_rehearsal.planted", fault).output


def test_a_block_whose_kernels_suit_only_long_passes_still_runs_a_short_one():
    assert "The short pass ran." in launch("tests.cuda_rehearsal.planted", "long_kernels").output


def test_kernels_are_planned_for_full_passes_after_a_filler():
    output = launch("tests.cuda_rehearsal.planted", "none_after_a_filler").output
    planned_elements = [int(count) for count in re.findall(r"size_hints=\{'x': (\d+)\}", output)]
    assert planned_elements and min(planned_elements) >= 4096 * 64
