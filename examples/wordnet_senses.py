"""Teach the pretrained SmolLM2-135M to link a word in a sentence to its WordNet sense, on a CPU.

    apt-get install wordnet-base
    python examples/wordnet_senses.py --save runs/wordnet

The sentences and definitions are from WordNet 3.0, copyright 2006 by Princeton University
(G. A. Miller, "WordNet: A Lexical Database for English", 1995).
"""

import json
import math
import random
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jsonlines
import tyro

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPT = Path(__file__).parent.parent / "train_onegen.py"
SETTINGS = {"loss_type": "InfoNCE", "info_nce_temperature": 0.05, "n_pos_per_sent": 1, "n_neg_per_pos": 1}
TOKENS = {
    "CTX": {"<MENTION>": " [", "</MENTION>": "]"},
    "GEN": {"[_CONTINUE_]": " and"},
    "RET": {"[LK]": " means", "[SE]": " means"},
}


@dataclass
class Config:
    save: Path = Path("runs/wordnet")
    """Gets the records, the workflow and, in run/, the trained model."""
    wordnet: Path = Path("/usr/share/wordnet")
    """The folder with data.noun."""
    training_words: int = 700
    held_out_words: int = 150


class Sense(NamedTuple):
    word: str
    uid: str
    definition: str
    sentence: str  # an example of the word in this sense


def read_senses(folder: Path) -> list[list[Sense]]:
    """By word: the nouns that have two to four senses with an example. No sense serves two words."""
    senses: dict[str, list[Sense]] = {}
    for line in (folder / "data.noun").read_text().splitlines():
        if line[0].isdigit():
            fields, gloss = line.split(" | ", 1)
            offset, _, _, _, word = fields.split()[:5]
            examples = [one for one in re.findall('"([^"]+)"', gloss) if re.search(rf"\b{re.escape(word)}\b", one)]
            if word.isalpha() and examples:
                definition = gloss.partition('"')[0].strip("; ")
                senses.setdefault(word, []).append(Sense(word, f"{word}.{offset}", definition, examples[0]))
    return [some for some in senses.values() if 2 <= len(some) <= 4]


def write_files(training: list[list[Sense]], held_out: list[list[Sense]], folder: Path) -> None:
    def write(name: str, records: list[Any]) -> None:
        with jsonlines.open(folder / name, "w") as file:
            file.write_all(records)

    def turn(question: str, answer: str, **links: Any) -> list[Any]:
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **links}]

    def query(sense: Sense, others: list[Sense]) -> dict[str, Any]:
        mention = f"<MENTION> {sense.word}</MENTION>[LK][_CONTINUE_]"
        marked = re.sub(rf" ?\b{sense.word}\b", mention, sense.sentence, count=1)
        negatives = [other.uid for other in others if other != sense]
        return {"messages": turn(f"{sense.sentence}\n", marked, positive=[sense.uid], negative=[negatives])}

    folder.mkdir(parents=True, exist_ok=True)
    senses = [sense for some in training + held_out for sense in some]
    write("db.jsonl", [{"uid": one.uid, "messages": turn(f"{one.definition}: {one.word}", "[SE]")} for one in senses])
    for name, words in (("train.jsonl", training), ("val.jsonl", held_out)):
        write(name, [query(sense, some) for some in words for sense in some])
    files = {"train": "[LK]", "db": "[SE]"}
    workflow = {
        f"info-data-{name}": {
            "file_path": f"{folder}/{name}.jsonl",
            "repr_token": [marker],
            "templator": "DocumentTemplator",
        }
        for name, marker in files.items()
    }
    train = {"learning_rate": 2e-4, "warmup_ratio": 0.1, "num_train_epochs": 1, "per_device_train_batch_size": 16}
    others = {"onegen": SETTINGS | {"lambda_g": 1, "lambda_r": 1}, "special_token_list": TOKENS}
    others |= {"info-model": {"model_path": MODEL, "max_length": 128}, "train": train | {"save_only_model": True}}
    (folder / "workflow.json").write_text(json.dumps(workflow | others, indent=2))


def bm25_scores(queries: list[Sense], documents: list[Sense], k1: float = 1.2, b: float = 0.75) -> list[float]:
    """The query is the sentence, with the word itself counted five times more. Ties count against it, as for us."""
    bags = [Counter(re.findall(r"\w+", f"{one.definition} {one.word}".lower())) for one in documents]
    spread, mean_length = Counter(term for bag in bags for term in bag), fmean(bag.total() for bag in bags)
    rarity = {term: math.log(1 + (len(bags) - n + 0.5) / (n + 0.5)) for term, n in spread.items()}
    damping, ranks = [k1 * (1 - b + b * bag.total() / mean_length) for bag in bags], []
    for query in queries:
        terms = re.findall(r"\w+", query.sentence.lower()) + [query.word.lower()] * 5
        scores = [
            sum(rarity[term] * bag[term] * (k1 + 1) / (bag[term] + damp) for term in terms if term in bag)
            for bag, damp in zip(bags, damping, strict=True)
        ]
        own = scores[documents.index(query)]
        ranks.append(sum(score >= own for score in scores))
    return [fmean(rank <= 1 for rank in ranks), fmean(rank <= 5 for rank in ranks), fmean(1 / rank for rank in ranks)]


def train(folder: Path, name: str, *flags: str) -> list[float]:
    """The last validation's recall@1, recall@5 and MRR."""
    command: list[Any] = [sys.executable, SCRIPT, "--workflow", folder / "workflow.json", "--save", folder / name]
    subprocess.run([*command, "--val-path", folder / "val.jsonl", "--num-workers", "0", *flags], check=True)
    scores = json.loads((folder / name / "metrics.jsonl").read_text().splitlines()[-1])
    return [scores[f"val_{key}"] for key in ("recall@1", "recall@5", "mrr")]


def main(cfg: Config) -> None:
    if not (cfg.wordnet / "data.noun").exists():
        sys.exit(f"error: {cfg.wordnet} has no data.noun. Install wordnet-base, or give --wordnet.")
    words = read_senses(cfg.wordnet)
    random.Random(0).shuffle(words)
    held_out, training = words[: cfg.held_out_words], words[cfg.held_out_words :][: cfg.training_words]
    write_files(training, held_out, cfg.save)
    queries, documents = ([sense for some in part for sense in some] for part in (held_out, training + held_out))
    results = {
        "BM25": bm25_scores(queries, documents),
        "before": train(cfg.save, "untrained", "--lr", "0", "--train-iters", "1"),
        "after": train(cfg.save, "run"),
    }
    print(f"\n{len(queries)} held-out sentences, {len(documents)} senses\n{'':8}recall@1  recall@5       MRR")
    for name, scores in results.items():
        print(f"{name:6}" + "".join(f"{score:10.3f}" for score in scores))


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
