"""The published metrics of question answering and entity linking."""

import re
import string
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

UNKNOWN = "Unknown"  # a gold mention whose entity is not in the knowledge base
_VERDICTS = (["yes"], ["no"], ["noanswer"])  # these answers get no partial credit


def normalised_words(text: str) -> list[str]:
    text = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def overlap(predicted: Iterable[Hashable], gold: Iterable[Hashable]) -> dict[str, float]:
    """Precision, recall and F1. An item that occurs twice counts twice."""
    found, wanted = Counter(predicted), Counter(gold)
    correct = (found & wanted).total()
    if not correct:
        return {"precision": 0.0, "recall": 0.0, "f1": 0.0}
    f1 = 2 * correct / (found.total() + wanted.total())
    return {"precision": correct / found.total(), "recall": correct / wanted.total(), "f1": f1}


def exact_match_and_f1(answer: str | None, golds: Sequence[str]) -> tuple[float, float]:
    """Each is the best over the gold answers."""
    if answer is None:
        return 0.0, 0.0
    words = normalised_words(answer)
    matches, f1s = [], []
    for gold in map(normalised_words, golds):
        is_verdict = words in _VERDICTS or gold in _VERDICTS
        matches.append(float(words == gold))
        f1s.append(0.0 if is_verdict and words != gold else overlap(words, gold)["f1"])
    return max(matches), max(f1s)


def linking_metrics(records: Iterable[dict[str, Any]]) -> dict[str, float]:
    """From records with `text`, `labels`, `output`, `output_mentions` and `output_qid`."""
    gold_links: Counter = Counter()
    links: Counter = Counter()
    gold_mentions, mentions = [], []
    for number, record in enumerate(records):
        labels = _labelled_mentions(record)
        gold, predicted = _links_to_score(number, record, labels)
        gold_links.update(gold)
        links.update(predicted)
        gold_mentions += [mention for mention, _ in labels]
        mentions += re.findall("<MENTION>(.*?)</MENTION>", record["output"], re.DOTALL)

    metrics = {}
    for name, value in overlap(links, gold_links).items():
        metrics[f"linking_{name}"] = value
    for name, value in overlap(mentions, gold_mentions).items():
        metrics[f"mention_{name}"] = value
    return metrics


class _Link(NamedTuple):
    record: int
    mention: str
    uid: str


def _labelled_mentions(record: dict[str, Any]) -> list[tuple[str, str]]:
    """The text of each labelled mention, with its entity's uid."""
    labels = []
    for label in record["labels"]:
        mention = record["text"][slice(*label["span"])]
        labels.append((mention, str(label["entity_id"])))
    return labels


def _links_to_score(number: int, record: dict[str, Any], labels: list[tuple[str, str]]) -> tuple[Counter, Counter]:
    """One record's gold links and predicted links."""
    gold = Counter(_Link(number, mention.strip(), uid) for mention, uid in labels if uid != UNKNOWN)
    predictions = zip(record["output_mentions"], record["output_qid"], strict=True)
    predicted = Counter(_Link(number, mention.strip(), uid) for mention, uid in predictions)
    for mention, uid in labels:
        if uid == UNKNOWN:
            # One prediction with this text is not scored: a wrong one, if there is any.
            wrong = predicted - gold
            same_text = [link for link in (*wrong, *predicted) if link.mention == mention.strip()]
            predicted -= Counter(same_text[:1])
    return gold, predicted
