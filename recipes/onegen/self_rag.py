"""Self-RAG's scoring: answer from each of the nearest passages, and let the model's own critique choose."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Any, Literal

import torch
from torch import Tensor

from common.data.loader import to_device
from common.errors import UserError
from recipes.onegen.batch import pack_all_markers
from recipes.onegen.rows import Row, split_template, unsupervised_row
from recipes.onegen.trained import TrainedModel
from recipes.onegen.writer import Draft, write

QUERY, DOCUMENT = "[Question Representation]", "[Document Fragment Representation]"
INSTRUCTION, RESPONSE = "### Instruction:\n", "\n\n### Response:\n"
# Each group of tokens, with what each is worth.
RETRIEVAL = {"[Retrieval]": 1.0, "[No Retrieval]": 0.0}
RELEVANCE = {"[Relevant]": 1.0, "[Irrelevant]": 0.0}
SUPPORT = {"[Fully supported]": 1.0, "[Partially supported]": 0.5, "[No support / Contradictory]": 0.0}
UTILITY = {f"[Utility:{level}]": (level - 3) / 2 for level in range(1, 6)}


@dataclass(kw_only=True)
class SelfRagFlags:
    # --- Self-RAG
    embed_template: str | None = None
    """The text around a passage, as the training documents have it, with {input} for the passage."""
    mode: Literal["always", "never", "adaptive"] = "adaptive"
    """When to retrieve."""
    threshold: float = 0.2
    """Adaptive mode retrieves when [Retrieval]'s share against [No Retrieval] is above this."""
    ndocs: int = 10
    """Passages that are answered from."""
    max_new_tokens: int = 100
    """An answer is cut here."""
    closed: bool = False
    """For tasks with fixed choices. An answer's scores are summed over the passages."""
    add_bos_token: bool = False
    """Start each prompt and passage with BOS."""


class SelfRagTask:
    """Records with `question`, `answers` and `ctxs`."""

    def __init__(self, trained: TrainedModel, cfg: SelfRagFlags) -> None:
        if cfg.ndocs < 1 or cfg.max_new_tokens < 1:
            raise UserError("--ndocs and --max-new-tokens must be at least 1.")
        if cfg.embed_template is None and cfg.mode != "never":
            raise UserError("give --embed-template: the training documents' instruction, with {input} for the passage.")
        self.trained, self.vocabulary, self.cfg = trained, trained.vocabulary, cfg
        self.embed_template = split_template(cfg.embed_template or "{input}", "--embed-template")
        self.bos = (self.vocabulary.tokenizer.bos_token or "") * cfg.add_bos_token
        for token in (QUERY, DOCUMENT, *RETRIEVAL, *RELEVANCE, *SUPPORT, *UTILITY):
            if not self.vocabulary.has(token):
                raise UserError(f"the model has no token {token}, so it was not trained for Self-RAG. Give --config.")

    def check(self, record: Any) -> None:
        if not isinstance(record.get("question"), str) or not isinstance(record.setdefault("ctxs", []), list):
            raise UserError("it needs `question` in quotes, and a list of `ctxs`.")
        if not all(isinstance(one, dict) and isinstance(one.get("text"), str) for one in record["ctxs"]):
            raise UserError("each of `ctxs` needs a `title` and a `text`.")
        if not isinstance(record.get("answers", []), list):
            raise UserError("`answers` must be a list.")

    def predict(self, records: list[Any], numbers: range) -> list[dict[str, Any]]:
        return [self._predict_one(record) for record in records]

    def metrics(self, records: list[Any]) -> dict[str, float]:
        golds = [(one["model_answer"], one["answers"]) for one in records if one.get("answers")]
        matches = [any(str(gold) in answer for gold in answers) for answer, answers in golds]
        scores = {"match": fmean(matches)} if matches else {}
        return scores | {"retrieval_share": fmean(one["retrieved"] for one in records)}

    @torch.no_grad()
    def _predict_one(self, record: Any) -> dict[str, Any]:
        cfg, passages = self.cfg, [f"{one.get('title', '')}\n{one['text']}" for one in record["ctxs"]]

        def prompt(more: str = "", *passage: str) -> list[int]:
            return self.vocabulary.fill([self.bos + INSTRUCTION, record["question"], RESPONSE + more, *passage])

        retrieves = bool(passages) and cfg.mode != "never"
        if retrieves and cfg.mode == "adaptive":
            retrieves = self._expected(self._log_probs(prompt(), [0])[0], RETRIEVAL) > cfg.threshold
        if not retrieves:
            draft = Draft(prompt("[No Retrieval]"), cfg.max_new_tokens)
            write(self.trained, [draft], self.vocabulary.stop_ids)
            return {"model_answer": self._text(draft), "retrieved": False, "candidates": []}

        before, after = self.embed_template
        rows = [self.vocabulary.fill([self.bos + before, passage, after + DOCUMENT]) for passage in passages]
        vectors = self.trained.embed([_ending_in_marker(ids) for ids in (prompt(f"[Retrieval]{QUERY}"), *rows)])
        nearest = list(islice((vectors[1:] @ vectors[0]).argsort(descending=True, stable=True).tolist(), cfg.ndocs))
        prompts = [prompt(f"[Retrieval]{QUERY}<paragraph>", passages[n], "</paragraph>") for n in nearest]
        drafts = [Draft(ids, cfg.max_new_tokens) for ids in prompts]
        write(self.trained, drafts, self.vocabulary.stop_ids)

        candidates: list[dict[str, Any]] = [
            {"ctx": n, "answer": self._text(draft), "score": self._score(draft)}
            for n, draft in zip(nearest, drafts, strict=True)
        ]
        totals: Counter = Counter()
        for one in candidates:
            totals[one["answer"]] += one["score"]
        best = max(candidates, key=lambda one: totals[one["answer"]] if cfg.closed else one["score"])
        return {"model_answer": best["answer"], "retrieved": True, "candidates": candidates}

    def _score(self, draft: Draft) -> float:
        log_probs = self._log_probs(draft.prompt, draft.ids)
        score = math.exp(log_probs[range(len(draft.ids)), draft.ids].mean()) + self._expected(log_probs[0], RELEVANCE)
        for group in (SUPPORT, UTILITY):
            ids = [self.vocabulary.id_of(token) for token in group]
            first = next((n for n, id_ in enumerate(draft.ids) if id_ in ids), None)
            score += 0 if first is None else self._expected(log_probs[first], group)
        return score

    def _log_probs(self, prompt: list[int], ids: list[int]) -> Tensor:
        """(ids, vocabulary): the distribution that each of `ids` came from."""
        row = unsupervised_row(prompt + ids, list(range(len(prompt) - 1, len(prompt) + len(ids) - 1)))
        model, batch = self.trained.model, to_device(pack_all_markers([row], [0]), self.trained.device)
        return model.logits(model(batch, vectors_only=True)[1].to(self.trained.dtype)).log_softmax(-1)

    def _expected(self, log_probs: Tensor, worth: dict[str, float]) -> float:
        shares = log_probs[[self.vocabulary.id_of(token) for token in worth]].softmax(0).tolist()
        return sum(share * value for share, value in zip(shares, worth.values(), strict=True))

    def _text(self, draft: Draft) -> str:
        return self.vocabulary.decode(draft.ids, with_special=False).strip()


def _ending_in_marker(ids: list[int]) -> Row:
    return unsupervised_row(ids, [len(ids) - 1])
