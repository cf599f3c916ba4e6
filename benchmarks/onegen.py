"""OneGen's workloads: a random Llama and random words, written in the real file formats."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.harness import Programs
from recipes.onegen.random_model import BOS, EOS, write_random_model

GROUP, ANCHORS, NEGATIVES = 2, 2, 2  # as in the original's multi-hop workflow for Qwen2-7B


@dataclass(frozen=True)
class Workload:
    sizes: dict[str, Any]
    vocabulary: int
    records: int  # every step takes all of them
    record_lengths: tuple[int, int]
    document_lengths: tuple[int, int]
    max_length: int
    steps: dict[str, int]  # by program


TINY = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 2, "num_attention_heads": 2}
WORKLOADS = {
    "tiny": Workload(TINY, 2048, 8, (30, 100), (10, 30), 120, dict.fromkeys(["ours", "stock", "original"], 6)),
    "full": Workload(
        {"num_hidden_layers": 8},
        32000,
        16,
        (300, 1000),
        (100, 300),
        1200,
        {"ours": 10, "stock": 10, "original": 4},
    ),
}


def prepare(size: str, folder: Path, device: torch.device) -> Programs:
    workload, generator = WORKLOADS[size], random.Random(0)
    words = [f"w{n}" for n in range(workload.vocabulary - 4)]  # BOS, EOS and two markers fill it up
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate([*words, BOS, EOS])}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    write_random_model(folder / "model", tokenizer, workload.sizes, device=device.type)

    def text(count: int) -> str:
        return " ".join(generator.choices(words, k=count)) + " "

    def turn(question: str, answer: str, **links: Any) -> list[Any]:
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **links}]

    with (folder / "db.jsonl").open("w") as documents, (folder / "data.jsonl").open("w") as records:
        for record in range(workload.records):
            uids = [[f"{record}.{anchor}.{n}" for n in range(1 + NEGATIVES)] for anchor in range(ANCHORS)]
            for uid in (uid for some in uids for uid in some):
                messages = turn(text(generator.randint(*workload.document_lengths) - 1), "[D]")
                print(json.dumps({"uid": uid, "messages": messages}), file=documents)
            half = generator.randint(*workload.record_lengths) // 2
            links = {"positive": [some[0] for some in uids], "negative": [some[1:] for some in uids]}
            answer = (text(half // ANCHORS - 2) + "[Q] w1 ") * ANCHORS + EOS
            print(json.dumps({"messages": turn(text(half), answer, **links)}), file=records)

    flags = [
        *("--append-eos", "false"),  # the rows of the baselines
        *("--db-path", folder / "db.jsonl", "--new-tokens", "[Q]", "w1", "[D]", "w2", "--no-shuffle"),
        *("--query-markers", "[Q]", "--document-markers", "[D]", "--query-templator", "DocumentTemplator"),
        *("--group-size", GROUP, "--n-pos-per-sent", ANCHORS, "--n-neg-per-pos", NEGATIVES),
        *("--global-batch-size", workload.records, "--max-length", workload.max_length),
    ]
    return Programs("train_onegen.py", "benchmarks.onegen_baselines", workload.steps, flags)
