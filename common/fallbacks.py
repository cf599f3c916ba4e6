"""Where this process has left the tuned path. Each kind is said once, and a run records it in run.json."""

import os
import sys
from collections.abc import Mapping

from tqdm import tqdm

SLOWER_WAYS = {
    "sdpa": "attention takes one SDPA call for each sample instead of the packed flash kernel",
    "looped_experts": "the experts run in a loop instead of as grouped matrix products",
    "eager_decoding": "decoding runs eagerly instead of as a CUDA graph",
}

taken: dict[str, str] = {}  # for each kind, why


def note(kind: str, reason: str) -> None:
    if kind in taken:
        return
    taken[kind] = reason
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(f"note: {SLOWER_WAYS[kind]}, because {reason}.", file=sys.stderr)  # a tool's result is on stdout


def note_all(reasons: Mapping[str, str]) -> None:
    """Another rank's, which only rank 0 may say."""
    for kind, reason in reasons.items():
        note(kind, reason)
