"""Several files, parquet and weights, through Anole's tokenize tool and its script."""

import base64
import json
import os
import shutil
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from pytest import approx

from recipes.anole.generate import load_model
from recipes.anole.layouts import open_source
from recipes.anole.rows import RowMaker
from tests.anole.helpers import HUB, RECORDS, REFERENCE, tool, train
from tests.launcher import metrics
from tests.ming.helpers import write_records


def test_tokenize_takes_pictures_inside_and_beside_several_files(tmp_path):
    pictures = [(REFERENCE / f"images/{n}.png").read_bytes() for n in range(4)]
    rows = [{"caption": "A cat", "image": {"bytes": pictures[n], "path": f"{n}.png"}, "id": n} for n in (0, 1)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "inside.parquet")
    for n in (2, 3):  # each folder has a picture of the same name
        (folder := tmp_path / f"beside/{n}").mkdir(parents=True)
        shutil.copyfile(REFERENCE / f"images/{n}.png", folder / "picture.png")
        write_records(folder / "raw.jsonl", [{"text": "A cat", "image": "picture.png", "response": None}])
    uri = "data:image/png;base64," + base64.b64encode(pictures[1]).decode()
    write_records(tmp_path / "uri.jsonl", [{"text": "A cat", "image": uri}])

    flags = ("--data-path", *(tmp_path / name for name in ("inside.parquet", "beside", "uri.jsonl")))
    flags += ("--columns", "text=caption", "--output", tmp_path / "out.jsonl", "--num-workers", 1)
    assert "Keys that are not used: `id` (2)." in tool("tokenize", "--load", HUB, *flags).output
    found = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [line["image_tokens"] for line in found] == [RECORDS[n]["image_tokens"] for n in (0, 1, 2, 3, 1)]
    assert (found[1]["text"], found[1]["image"], found[1]["id"]) == ("A cat", {"path": "1.png"}, 1)


def mean_loss(records):
    """One row at a time, outside the training loop."""
    source = open_source(HUB)
    model, maker = load_model(source, torch.device("cpu")), RowMaker(source.vocabulary, "original", 4096)
    return -torch.cat([model(maker.pack([maker.make(record)])) for record in records]).mean().item()


def _with_a_cache_for_each_rank(folder):
    os.environ["XDG_CACHE_HOME"] = str(folder / f"cache-{os.environ['RANK']}")


def test_a_weighted_mix_logs_each_source_and_resumes_on_another_layout(tmp_path):
    records = [{"text_tokens": [100 + n] * 2**n, "image_tokens": RECORDS[n % 4]["image_tokens"]} for n in range(6)]
    small = write_records(tmp_path / "small.jsonl", [record | {"score": 1} for record in records[:2]])
    (shards := tmp_path / "shards").mkdir()
    for n in (2, 4):
        pq.write_table(pa.Table.from_pylist(records[n : n + 2]), shards / f"{n}.parquet")
    flags = ("--lr", 0, "--global-batch-size", 8, "--micro-batch-size", 3, "--train-iters", 2)
    run = partial(train, tmp_path / "run", *flags, "--data-path", f"{shards}:0.5", "--data-path")

    planned = run(f"{small}:3", "--check", "--global-batch-size", 1).output
    assert "2 steps, 8 to an epoch" in planned and "shards: 2 from its 4" in planned

    probe = partial(_with_a_cache_for_each_rank, tmp_path)
    output = run(f"{small}:3", "--stop-after", 1, processes=2, nodes=2, probe=probe).output
    assert "Keys that are not used: `score` (2)." in output and "small.jsonl: 6 from its 2" in output
    assert f"the training data differs: --data-path was {shards}:0.5" in run(f"{small}:2", check=False).error
    run(f"{small}:3")

    # A step is an epoch. The lengths are powers of two, so a step's count of targets tells which rows it took.
    picture, halves = len(RECORDS[0]["image_tokens"]) - 1, []
    for row in metrics(tmp_path / "run"):
        text_tokens = row["targets"] - 8 * picture - 3 * (1 + 2)
        half = [n for n in range(2, 6) if text_tokens & 2**n]
        assert row["loss/small.jsonl"] == approx(mean_loss(records[:2]), rel=1e-5)
        assert row["loss/shards"] == approx(mean_loss([records[n] for n in half]), rel=1e-5)
        halves += half
    assert sorted(halves) == [2, 3, 4, 5]


def test_val_fraction_holds_rows_out_of_training(tmp_path):
    flags = ("--lr", 0, "--val-fraction", 0.25, "--mode", "head", "--keep-best", "val_text_loss")
    output = train(tmp_path / "head", *flags).output
    assert "(held out): 1 row, " in output
    assert "--keep-best val_text_loss keeps nothing" in output

    train(tmp_path / "run", *flags[:4])
    (step,), (validation,) = metrics(tmp_path / "run"), metrics(tmp_path / "run", "val_loss")
    (held_out,) = [record for record in RECORDS if mean_loss([record]) == approx(validation["val_loss"], rel=1e-6)]
    assert step["loss"] == approx(mean_loss([record for record in RECORDS if record != held_out]), rel=1e-5)
    assert not any(key.startswith("loss/") for key in step)
