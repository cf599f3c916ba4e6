"""From the user's record files to micro-batches: reading, scanning, sample order, packing and loading."""

from common.data.heaviest import heaviest_batches
from common.data.loader import to_device, training_batches, validation_batches

__all__ = ["heaviest_batches", "to_device", "training_batches", "validation_batches"]
