"""An index: every document marker's vector, with the documents' text, in one safetensors file."""

import hashlib
import json
from collections.abc import Iterator
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save, save_file
from torch import Tensor

from common.distributed.world import World
from common.errors import UserError
from recipes.onegen.documents import Documents
from recipes.onegen.templators import parse_conversation
from recipes.onegen.trained import TrainedModel
from recipes.shared.resumable_work import Pieces

FORMAT, FORMAT_VERSION = "plainloop-onegen-index", 1
DOCUMENTS_PER_PIECE = 2048  # what an interruption can cost each rank
ROWS_PER_PRODUCT = 2**16


class Hit(NamedTuple):
    uid: str
    marker: int  # within the document
    cosine: float
    text: str


class Index:
    """Search is exact."""

    def __init__(self, path: Path, trained: TrainedModel) -> None:
        if (metadata := _metadata(path))["model"] != trained.fingerprint:
            raise UserError(
                f"{path} was made by another model ({metadata['model_path']}, as it was then), whose vectors mean "
                "nothing to this one. Make a new index with python -m recipes.onegen.index."
            )
        self.inputs = metadata["inputs"]  # a fingerprint of the documents and their rows
        with safe_open(path, "pt") as file:
            self.vectors = file.get_tensor("vectors").to(trained.device)  # (markers, width)
            self.first_markers = file.get_tensor("first_markers").numpy()  # (documents + 1,)
            self.entries = json.loads(file.get_tensor("documents").numpy().tobytes())

    def search(self, queries: Tensor, count: int) -> list[list[Hit]]:
        """The nearest markers to each unit vector, best first."""
        scores = torch.cat([queries @ some.float().T for some in self.vectors.split(ROWS_PER_PRODUCT)], dim=1)
        cosines, slots = (x.tolist() for x in scores.topk(min(count, len(self.vectors))))
        return [list(map(self._hit, *row)) for row in zip(slots, cosines, strict=True)]

    def _hit(self, slot: int, cosine: float) -> Hit:
        document = int(np.searchsorted(self.first_markers, slot, side="right")) - 1
        uid, text = self.entries[document]
        return Hit(uid, slot - int(self.first_markers[document]), cosine, text)


def ensure_index(path: Path, trained: TrainedModel, documents: Documents, world: World, flag: str) -> None:
    """Make the index, unless this model has made it from these documents. It replaces only an index. A collective."""
    inputs = [documents.records.fingerprint, trained.vocabulary.fingerprint(), vars(documents.maker.form)]
    key = {"model": trained.fingerprint, "inputs": hashlib.sha256(json.dumps(inputs).encode()).hexdigest()}
    if world.on_main(lambda: path.exists() and key.items() <= _metadata(path).items()):
        world.print(f"{path} is up to date.")
        return
    pieces = Pieces(path, [key, trained.dtype], len(documents.uids), DOCUMENTS_PER_PIECE, world, flag)
    for piece in pieces.with_progress("Indexing"):
        pieces.save(piece, save({"vectors": trained.embed([documents.row(n) for n in piece]).half().cpu()}))

    def join(contents: Iterator[bytes], joined: Path) -> None:
        vectors, done = torch.empty(documents.first_markers[-1], trained.source.sizes.hidden_size, dtype=torch.half), 0
        for some in (load(content)["vectors"] for content in contents):
            vectors[done : done + len(some)], done = some, done + len(some)
        entries = bytearray(json.dumps(list(zip(documents.uids, _texts(documents), strict=True))).encode())
        tensors = {"vectors": vectors, "first_markers": torch.tensor(documents.first_markers)}
        about = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "model_path": str(trained.source.folder.path)}
        save_file(tensors | {"documents": torch.frombuffer(entries, dtype=torch.uint8)}, joined, about | key)

    pieces.join(join)
    world.print(f"{len(documents.uids):,} documents are in {path}")


def _texts(documents: Documents) -> list[str]:
    """A record's `text`. Failing that, its user messages, less the lines of instruction that all of them start with."""
    records: Iterator[Any] = (documents.records.value(line) for line in documents.lines)
    given, spoken = zip(
        *((one.get("text"), "".join(parse_conversation(one).turns[::2])) for one in records), strict=True
    )
    first, last = min(spoken).split("\n")[:-1], max(spoken).split("\n")[:-1] if len(spoken) > 1 else []
    instruction = sum(len(line) + 1 for line, _ in takewhile(lambda pair: eq(*pair), zip(first, last, strict=False)))
    return [text if isinstance(text, str) else whole[instruction:] for text, whole in zip(given, spoken, strict=True)]


def _metadata(path: Path) -> dict[str, str]:
    if not path.is_file():
        raise UserError(f"{path}: no such file. Make an index with python -m recipes.onegen.index.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except (OSError, SafetensorError):
        metadata = {}
    if metadata.get("format") != FORMAT:
        raise UserError(f"{path} is not a whole plainloop index, and is left as it is. Choose another path.")
    if int(metadata["format_version"]) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer plainloop. Upgrade to use it.")
    return metadata
