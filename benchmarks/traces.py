"""Where a --profile trace says that the time went."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

MOST_SHOWN = 15


def summarise_trace(path: Path) -> dict[str, Any]:
    """The costliest kernels, and the share of the time in which one was running. Without a GPU: torch's operations."""
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event.get("ph") == "X"]
    work = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    work = work or [event for event in events if event.get("cat") == "cpu_op" and event["name"].startswith("aten::")]
    work.sort(key=lambda event: (event["ts"], -event["dur"]))

    microseconds: dict[str, float] = Counter()  # type: ignore[assignment]
    busy_until = work[0]["ts"]
    for event in work:
        end = event["ts"] + event["dur"]
        if end > busy_until:  # otherwise it ran within another, which has been counted
            microseconds[event["name"][:120]] += end - max(event["ts"], busy_until)
            busy_until = end
    total = busy_until - work[0]["ts"]
    costliest = sorted(microseconds, key=microseconds.__getitem__, reverse=True)[:MOST_SHOWN]
    return {
        "seconds": total / 1e6,
        "busy_share": sum(microseconds.values()) / total,
        "shares": {name: microseconds[name] / total for name in costliest},
    }
