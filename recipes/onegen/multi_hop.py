"""Multi-hop question answering, in which each question searches its own context."""

import re
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from common.data.records import read_records
from common.errors import UserError
from recipes.onegen.answer_metrics import exact_match_and_f1
from recipes.onegen.eval_config import EvalConfig
from recipes.onegen.rows import Row, unsupervised_row
from recipes.onegen.writer import Draft, write

FINAL_ANSWER = re.compile("<FINAL-ANSWER>(.*?)</FINAL-ANSWER>", re.DOTALL)


class MultiHopTask:
    """Records with `question`, `answer` and `context`, as in HotpotQA and 2WikiMultihopQA."""

    def __init__(self, config: EvalConfig, aliases: Path | None) -> None:
        self.config, self.trained, self.prompting = config, config.trained, config.prompting
        self.aliases: dict[str, list[str]] = {}
        for place, entry in read_records(aliases) if aliases else []:
            if not isinstance(entry, dict) or "Q_id" not in entry:
                raise UserError(f"{place}: it needs `Q_id`, with its `aliases` and `demonyms`.")
            self.aliases[entry["Q_id"]] = [*entry.get("aliases", []), *entry.get("demonyms", [])]

    def check(self, record: Any) -> None:
        if not isinstance(record.get("question"), str) or not isinstance(context := record.get("context"), list):
            raise UserError("it needs `question` in quotes, and a list of `context`.")
        for entry in context:
            is_pair = isinstance(entry, list) and [type(one) for one in entry] == [str, list]
            if not is_pair or not all(isinstance(sentence, str) for sentence in entry[1]):
                raise UserError("each entry of `context` must be [title, [sentences]].")
        self.prompting.prompt(self.trained, record["question"])

    def predict(self, records: list[Any], numbers: range) -> list[dict[str, Any]]:
        config, prompting, vocabulary = self.config, self.prompting, self.trained.vocabulary
        contexts = [[(title, sentences) for title, sentences in one["context"] if sentences] for one in records]
        owners = [[document for document in context for _ in document[1]] for context in contexts]  # by sentence
        rows = [self._document_row(*document) for context in contexts for document in context]
        vectors = self.trained.embed(rows).split([len(own) for own in owners])  # once, however many hops follow
        prompts = [prompting.prompt(self.trained, record["question"]) for record in records]
        drafts = [Draft(prompt, prompting.max_new_tokens, n) for prompt, n in zip(prompts, numbers, strict=True)]
        titles: list[list[str]] = [[] for _ in records]

        def retrieve(number: int, draft: Draft, vector: Tensor) -> None:
            draft.is_done = len(titles[number]) == config.max_retrievals or not owners[number]
            if not draft.is_done:
                title, sentences = owners[number][int((vectors[number] @ vector).argmax())]
                titles[number].append(title)
                draft.ids += vocabulary.fill(
                    [config.document_template[0], "".join(sentences), config.document_template[1]]
                )
                draft.budget = prompting.max_new_tokens

        queries = prompting.stop_ids & prompting.marker_ids
        write(self.trained, drafts, prompting.stop_ids - queries, queries, retrieve, prompting.sampling)
        return [
            {
                "model_output": vocabulary.decode(draft.prompt + draft.ids),
                "model_answer": found[1] if (found := FINAL_ANSWER.search(vocabulary.decode(draft.own_ids))) else None,
                "retrieved_titles": own,
            }
            for draft, own in zip(drafts, titles, strict=True)
        ]

    def metrics(self, records: list[Any]) -> dict[str, float]:
        scores = [
            exact_match_and_f1(one["model_answer"], [str(one["answer"]), *self.aliases.get(one.get("answer_id"), [])])
            for one in records
            if one.get("answer") is not None
        ]
        return dict(zip(("exact_match", "f1"), map(fmean, zip(*scores, strict=True)), strict=False))

    def _document_row(self, title: str, sentences: list[str]) -> Row:
        config, (before, after) = self.config, self.config.embed_template
        parts = [before, f"wiki title: {title}\ncontent: {sentences[0]}", after + config.connector]
        parts += [part for sentence in sentences[1:] for part in (sentence, config.connector)]
        ids = self.prompting.encode(self.trained, parts)
        markers = [n for n, id_ in enumerate(ids) if id_ in self.prompting.marker_ids][config.skipped_markers :]
        if len(markers) != len(sentences):
            raise UserError(
                f"{config.file.path} gives {len(markers)} markers to a document of {len(sentences)} sentences. "
                "sentence_connector must be one marker, and skip_repr_token_cnt those in embed_template."
            )
        return unsupervised_row(ids, markers)
