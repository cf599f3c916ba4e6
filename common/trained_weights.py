"""What an export takes from a run besides the model's files: the trained weights, and where they came from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.checkpointing.checkpoint_folder import Checkpoint
from common.checkpointing.checkpoints import read_weights
from common.checkpointing.export import WeightsOfStep
from common.checkpointing.model_card import Origin, serving_advice
from common.distributed.quantized import adapted_blocks, quantize_frozen
from common.reporting.metrics import read_metrics


def origin_of(record: Mapping[str, Any], step: int, scores: Mapping[str, float], run_folder: Path) -> Origin:
    training: dict[str, float] = {}
    for row in read_metrics(run_folder):
        if row["step"] == step:
            training |= {key: row[key] for key in ("loss", "reward") if row.get(key) is not None}
    return Origin(record, step, training | dict(scores))


def weights_in(checkpoint: Checkpoint, model: Any = None) -> WeightsOfStep:
    """A tool gives its `model`, which has no weights, so that its frozen layers are marked as the run's were."""
    state = checkpoint.state
    origin = origin_of(state["run"], checkpoint.step, state["scores"], checkpoint.path.parent.parent)
    if model is not None and (kind := state["run"]["flags"].get("quantize_frozen")):
        quantize_frozen(model, kind, origin.compute_dtype, adapted_blocks(model))
    return WeightsOfStep(read_weights(checkpoint), origin)


def report_export(checkpoint: Checkpoint, folder: Path) -> None:
    print(f"The model of step {checkpoint.step} is in {folder}")
    if advice := serving_advice(folder, checkpoint.state["run"]["flags"]):
        print(advice)
