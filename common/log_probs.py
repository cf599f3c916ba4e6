"""Log-probabilities of target tokens, without float32 logits for a whole batch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHUNK_LOGITS = 2**29  # 1 GiB in bf16


class TargetLogProbs(nn.Module):
    """`forward` takes one chunk. It is a module so that it is compiled and recomputed as blocks are."""

    def forward(self, hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        logits = F.linear(hidden, head).float()  # (targets, vocabulary)
        return -F.cross_entropy(logits, targets, reduction="none")

    def in_chunks(self, hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        """(targets,) from hidden (targets, width), head (vocabulary, width) and targets (targets,)."""
        count = len(targets)
        if count < 2:  # torch.compile would make separate graphs for 0 and 1 rows
            hidden, targets = F.pad(hidden, (0, 0, 0, 2)), F.pad(targets, (0, 2))
        chunks = min(math.ceil(len(targets) * len(head) / CHUNK_LOGITS), len(targets) // 2)
        pieces = zip(hidden.tensor_split(chunks), targets.tensor_split(chunks), strict=True)
        return torch.cat([self(rows, head, wanted)[:count] for rows, wanted in pieces])
