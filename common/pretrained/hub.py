"""Finding a model by its folder or its hub id, with one download for the whole job."""

import re
import sys
from collections.abc import Callable
from pathlib import Path

from common.distributed.progress import is_terminal
from common.distributed.world import World
from common.errors import UserError

# The same weights in other formats. They are not downloaded, and in an export they would be stale.
OTHER_WEIGHT_FORMATS = ["onnx", "onnx/*", "*.gguf", "pytorch_model*.bin", "pytorch_model.bin.index.json"]


def find_folder(name: str, flag: str = "--load", takes_pickles: bool = False) -> Path:
    """A local folder as it is; a hub id through the hub's cache, which also serves a node that is offline."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or path.parent.is_dir():
        raise UserError(f"{flag} {name}: no such folder. Give a model's folder or a hub id.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    if not is_terminal(sys.stderr):
        disable_progress_bars()
        print(f"Fetching {name}, unless it is cached.", file=sys.stderr, flush=True)
    try:
        folder = Path(snapshot_download(name, ignore_patterns=OTHER_WEIGHT_FORMATS))
        if takes_pickles and not any(folder.glob("*.safetensors")):
            snapshot_download(name, allow_patterns="pytorch_model*.bin")
        return folder
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the system's
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{flag} {name}: no such folder, and the hub did not give it ({cause}). "
            "For a node without a network, run --check first on one that has it and shares HF_HOME."
        ) from None


def find_folder_once(name: str, world: World, flag: str = "--load", takes_pickles: bool = False) -> Path:
    return download_once(lambda: find_folder(name, flag, takes_pickles), world)


def download_once(download: Callable[[], Path], world: World) -> Path:
    """Rank 0 downloads. Only a node that cannot see its cache downloads too, once. Every rank must call this."""
    path = world.on_main(download)
    if world.local_rank == 0 and not path.exists():
        path = download()
    return world.gather(path)[world.rank - world.local_rank]
