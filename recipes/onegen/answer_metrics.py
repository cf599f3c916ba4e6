"""The published metrics of question answering and entity linking."""

import re
import string
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

UNKNOWN = "Unknown"  # a gold mention whose entity is not in the knowledge base


def normalised_words(text: str) -> list[str]:
    text = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def overlap(predicted: Iterable[Hashable], gold: Iterable[Hashable]) -> dict[str, float]:
    """Of two multisets."""
    found, wanted = Counter(predicted), Counter(gold)
    if not (right := (found & wanted).total()):
        return {"precision": 0.0, "recall": 0.0, "f1": 0.0}
    f1 = 2 * right / (found.total() + wanted.total())
    return {"precision": right / found.total(), "recall": right / wanted.total(), "f1": f1}


def exact_match_and_f1(answer: str | None, golds: Sequence[str]) -> tuple[float, float]:
    """Each is the best over the gold answers."""
    if answer is None:
        return 0.0, 0.0
    words, matches, f1s = normalised_words(answer), [], []
    for gold in map(normalised_words, golds):
        is_verdict = any(one in (["yes"], ["no"], ["noanswer"]) for one in (words, gold))
        matches.append(float(words == gold))
        f1s.append(0.0 if is_verdict and words != gold else overlap(words, gold)["f1"])
    return max(matches), max(f1s)


def linking_metrics(records: Iterable[dict[str, Any]]) -> dict[str, float]:
    """From records with `text`, `labels`, `output`, `output_mentions` and `output_qid`."""
    gold_links: Counter = Counter()
    links: Counter = Counter()
    gold_mentions, mentions = [], []
    for number, record in enumerate(records):
        labels = [(record["text"][slice(*label["span"])], str(label["entity_id"])) for label in record["labels"]]
        gold = Counter((number, mention.strip(), uid) for mention, uid in labels if uid != UNKNOWN)
        pairs = zip(record["output_mentions"], record["output_qid"], strict=True)
        found = Counter((number, mention.strip(), uid) for mention, uid in pairs)
        for excused in (mention.strip() for mention, uid in labels if uid == UNKNOWN):
            same_text = [link for link in (*(found - gold), *found) if link[1] == excused]  # a wrong one first
            found -= Counter(same_text[:1])
        gold_links.update(gold)
        links.update(found)
        gold_mentions += [mention for mention, _ in labels]
        mentions += re.findall("<MENTION>(.*?)</MENTION>", record["output"], re.DOTALL)
    parts = {"linking": overlap(links, gold_links), "mention": overlap(mentions, gold_mentions)}
    return {f"{part}_{name}": value for part, scores in parts.items() for name, value in scores.items()}
