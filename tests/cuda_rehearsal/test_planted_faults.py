"""The rehearsal fails for each kind of fault that it is there to find."""

import re

import pytest

from tests.launcher import launch

pytestmark = pytest.mark.cuda_rehearsal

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
    "grouped_type": "BF16 type|to be BFloat16|grouped_mm needs bf16",  # which check comes first depends on torch
    "recomputed_attention": "a backward graph recomputes",
    "index_of_zero": "copies a gradient to undo an index of 0",
    "too_much_shared_memory": "needs more shared memory",
    "decoding_sync": "the decoding step was not captured",
    "decoding_copy": "the decoding step was not captured",
}


@pytest.mark.ci
@pytest.mark.parametrize("fault", COMPLAINTS)
def test_a_planted_fault_is_found(fault):
    result = launch("tests.cuda_rehearsal.planted", fault, check=False)
    complaints = "|".join(map(re.escape, COMPLAINTS[fault].split("|")))
    assert any(result.codes) and re.search(complaints, result.output, re.IGNORECASE), result.output


@pytest.mark.every_version
@pytest.mark.parametrize("fault", ["none", "decoding_none", "decoding_first_run_waits"])
def test_the_same_model_passes_without_one(fault):
    assert "The rehearsal passed." in launch("tests.cuda_rehearsal.planted", fault).output
