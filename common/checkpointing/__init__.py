"""What a run keeps on disk: its folder, its checkpoints and its export."""

from common.checkpointing.checkpoint_folder import DATA, MODEL
from common.checkpointing.export import write_export
from common.checkpointing.run import Run, settle_batch_size

__all__ = ["DATA", "MODEL", "Run", "settle_batch_size", "write_export"]
