"""The flags that say how the files become rows of tokens. A workflow file gives their defaults."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tyro

from common.errors import UserError, suggestion
from common.flags import UNSET, CommonFlags, NeededCount, NeededPath, flag_name
from recipes.onegen.rows import RowFormat
from recipes.onegen.templators import CHAT, NAMES
from recipes.onegen.workflow import read_workflow


@dataclass
class DataFlags(CommonFlags):
    # --- Model and data
    workflow: Path | None = None
    """A workflow file of the original's. Any flag overrides it."""
    db_path: NeededPath = UNSET
    """The documents."""
    tokenizer_path: str | None = None
    """A folder or a hub id. Default: --load."""

    # --- Rows of tokens
    new_tokens: dict[str, str] = field(default_factory=dict)
    """Special tokens, each followed by the description whose mean embedding it starts from."""
    query_markers: tuple[str, ...] = ()
    """The tokens at which a training record gives a search vector."""
    document_markers: tuple[str, ...] = ()
    """The tokens at which a document gives one."""
    query_spans: tuple[str, ...] = ()
    """Pairs of opening and closing tokens. In a training record's answers, such a span is not a target."""
    document_spans: tuple[str, ...] = ()
    """The same for documents."""
    query_templator: str = CHAT
    """How a training record's messages become text. See docs/onegen.md."""
    document_templator: str = "DocumentTemplator"
    """The same for documents."""
    max_length: int = 1024
    """A record or a document is cut after this many tokens."""
    append_eos: bool = False
    """Add the tokenizer's end token to training records that have none."""

    # --- Groups and negatives
    group_size: int = 4
    """Consecutive records that share their negatives: the original's per_device_train_batch_size."""
    n_pos_per_sent: int = 1
    """Most anchors drawn from one record."""
    n_neg_per_pos: int = 4
    """Negatives for each anchor."""
    legacy_bpr: bool = False
    """The original's BPR, which pads each row and normalises along it, instead of the cosine."""
    padding_id: int | None = None
    """What --legacy-bpr pads with. Default: the end token."""
    gradient_accumulation_steps: int = 1
    """Groups for each rank in a step, where --global-batch-size is not given."""
    global_batch_size: NeededCount = UNSET
    """Records per optimizer step. Default: group size x accumulation x ranks, at the run's first start."""

    # --- For the original's launch scripts
    local_rank: int = 0
    """Accepted for the deepspeed launcher, and unused."""
    # For messages: the workflow's key behind a flag. And the hub data sets that stand in for absent files.
    keys: tyro.conf.Suppress[dict[str, str]] = field(default_factory=dict)
    hub_files: tyro.conf.Suppress[dict[str, tuple[str, str]]] = field(default_factory=dict)
    model_class: tyro.conf.Suppress[str | None] = None

    leave_results_alone = CommonFlags.leave_results_alone | {
        *("workflow", "db_path", "tokenizer_path", "gradient_accumulation_steps"),
        *("local_rank", "keys", "hub_files", "model_class"),
    }

    def other_defaults(self, given: set[str]) -> dict[str, Any]:
        return read_workflow(self.workflow, given, self.save) if self.workflow else {}

    def validate(self) -> None:
        missing = [flag_name(one) for one in ("db_path", "query_markers", "document_markers") if not vars(self)[one]]
        if missing and not self.demo:
            raise UserError(
                f"give --workflow FILE, or {' and '.join(missing)}; docs/onegen.md shows both ways. "
                "To try the script: --demo --save runs/demo"
            )
        super().validate()
        self.require_range(1, math.inf, "group_size", "gradient_accumulation_steps", "n_pos_per_sent")
        self.require_range(0, math.inf, "n_neg_per_pos", "padding_id")
        self.require_range(2, math.inf, "max_length")
        for kind in ("query", "document"):
            if (name := getattr(self, f"{kind}_templator")) not in NAMES:
                raise UserError(f"--{kind}-templator takes {', '.join(NAMES)}; not {name!r}.{suggestion(name, NAMES)}")
            if len(getattr(self, f"{kind}_spans")) % 2:
                raise UserError(f"--{kind}-spans takes pairs of an opening and a closing token.")

    def origin(self, name: str) -> str:
        """Where the user wrote a value."""
        return self.keys.get(name, flag_name(name))


def row_formats(flags: dict[str, Any]) -> tuple[RowFormat, RowFormat]:
    """Of training records and of documents, from a run's flags or a workflow's."""
    query, document = (
        RowFormat(
            flags[f"{kind}_templator"],
            tuple(flags[f"{kind}_markers"]),
            tuple(flags[f"{kind}_spans"]),
            flags["max_length"],
            append_eos=kind == "query" and flags.get("append_eos", False),
        )
        for kind in ("query", "document")
    )
    return query, document
