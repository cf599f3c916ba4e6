"""Entity linking: the model repeats a text with its names marked, and each marker finds its entity."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from common.distributed.world import World
from common.errors import UserError
from common.flags import ReadingFlags
from recipes.onegen.answer_metrics import linking_metrics
from recipes.onegen.documents import Documents
from recipes.onegen.eval_config import EvalConfig, Prompting
from recipes.onegen.rows import Row, RowFormat, RowMaker, unsupervised_row
from recipes.onegen.search import Hit, Index, ensure_index
from recipes.onegen.templators import Conversation
from recipes.onegen.trained import TrainedModel
from recipes.onegen.writer import Draft, write

LAST_MENTION = re.compile(r".*<MENTION>(.*?)</MENTION>\s*", re.DOTALL)


class Linked(NamedTuple):
    output: str
    mentions: list[str]
    hits: list[Hit]


class Linker:
    """`rules` force a token after a text. Nothing predicts the token after a marker, so one is usually needed."""

    def __init__(self, trained: TrainedModel, index: Index, prompting: Prompting, rules: Mapping[str, int]) -> None:
        self.trained, self.index, self.prompting, self.rules = trained, index, prompting, rules
        spellings = (trained.vocabulary.decode([id_]) for id_ in range(trained.vocabulary.size if rules else 0))
        self.pause_ids = prompting.marker_ids | {
            id_
            for id_, last in enumerate(spellings)
            if last and any(text.endswith(last) or last.endswith(text) for text in rules)
        }

    def link(self, texts: Sequence[str], seeds: Sequence[int]) -> list[Linked]:
        prompting, decode = self.prompting, self.trained.vocabulary.decode
        prompts = [prompting.prompt(self.trained, text) for text in texts]
        drafts = [Draft(prompt, prompting.max_new_tokens, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        results = [Linked("", [], []) for _ in texts]

        def on_pause(number: int, draft: Draft, vector: Tensor) -> None:
            if draft.ids[-1] in prompting.marker_ids:
                before = decode(draft.ids[:-1])
                mention = LAST_MENTION.fullmatch(before)
                results[number].mentions.append(mention[1] if mention else "")
                results[number].hits.extend(self.index.search(vector[None], 1)[0])
            draft.ids += [id_ for text, id_ in self.rules.items() if decode(draft.ids).endswith(text)][:1]

        write(
            self.trained,
            drafts,
            prompting.stop_ids - prompting.marker_ids,
            self.pause_ids,
            on_pause,
            prompting.sampling,
        )
        return [result._replace(output=decode(draft.ids)) for result, draft in zip(results, drafts, strict=True)]


class LinkingTask:
    """Records with `text` and `labels`; or, for disambiguation, `sentence`, `labeled_sentence` and `gt_qid_list`."""

    def __init__(self, config: EvalConfig) -> None:
        self.config, self.trained = config, config.trained

    def prepare(self, world: World) -> str:
        """Opens the index, and returns what it was made from. A collective."""
        config = self.config
        self.linker = Linker(self.trained, open_entities(config, world), config.prompting, config.rules)
        return self.linker.index.inputs

    def check(self, record: Any) -> None:
        if "labeled_sentence" in record:
            golds = record.get("gt_qid_list")
            if not all(isinstance(record.get(key), str) for key in ("sentence", "labeled_sentence")):
                raise UserError("it needs `sentence` and `labeled_sentence` in quotes.")
            if not isinstance(golds, list) or len(golds) != len(self._labelled_row(record).markers):
                raise UserError("`gt_qid_list` must have an id for each marker of `labeled_sentence`.")
            return
        if not isinstance(record.get("text"), str) or not isinstance(record.setdefault("labels", []), list):
            raise UserError("it needs `text` in quotes, and a list of `labels`.")
        for label in record["labels"]:
            span = label.get("span") if isinstance(label, dict) and "entity_id" in label else None
            if not isinstance(span, list) or [str(one).removesuffix(".0").isdecimal() for one in span] != [True] * 2:
                raise UserError("each label needs `span`, as [start, end], and `entity_id`.")
            label["span"] = [int(float(one)) for one in span]
        self.config.prompting.prompt(self.trained, record["text"])

    def predict(self, records: list[Any], numbers: range) -> list[dict[str, Any]]:
        marked = {n: record for n, record in zip(numbers, records, strict=True) if "labeled_sentence" in record}
        plain = {n: record["text"] for n, record in zip(numbers, records, strict=True) if n not in marked}
        results: dict[int, dict[str, Any]] = {}
        for n, one in zip(plain, self.linker.link(list(plain.values()), list(plain)) if plain else [], strict=True):
            results[n] = {
                "output": one.output,
                "output_mentions": one.mentions,
                "output_qid": [h.uid for h in one.hits],
            }
        rows = [self._labelled_row(record) for record in marked.values()]
        hits = iter(self.linker.index.search(self.trained.embed(rows), 1))
        for n, row in zip(marked, rows, strict=True):
            results[n] = {"pred_qid_list": [next(hits)[0].uid for _ in row.markers]}
        return [results[n] for n in numbers]

    def metrics(self, records: list[Any]) -> dict[str, float]:
        marked = [record for record in records if "labeled_sentence" in record]
        right = [str(a) == b for one in marked for a, b in zip(one["gt_qid_list"], one["pred_qid_list"], strict=True)]
        scores = linking_metrics(one for one in records if "labeled_sentence" not in one) if records != marked else {}
        return scores | ({"disambiguation_accuracy": sum(right) / len(right)} if right else {})

    def _labelled_row(self, record: Any) -> Row:
        before, after = self.config.prompting.input_template
        ids = self.config.prompting.encode(
            self.trained, [before, record["sentence"], after + record["labeled_sentence"]]
        )
        markers = [n for n, id_ in enumerate(ids) if id_ in self.config.prompting.marker_ids]
        in_prompt = self.config.prompting.prompt(self.trained, record["sentence"])
        return unsupervised_row(ids, markers[sum(id_ in self.config.prompting.marker_ids for id_ in in_prompt) :])


@dataclass(frozen=True)
class _EntityFormat(RowFormat):
    skipped_markers: int = 0


class _EntityRows(RowMaker):
    """As the original indexes entities: BOS first, and markers counted from the row's start, prompts included."""

    form: _EntityFormat

    def make(self, conversation: Conversation, with_remarks: bool = False) -> Row:
        bos = self.vocabulary.tokenizer.bos_token or ""
        ids = self.vocabulary.encode(bos + "".join(self.templator.segments(conversation)))
        markers = [n for n, id_ in enumerate(ids) if id_ in self.marker_ids][self.form.skipped_markers :]
        row = unsupervised_row(ids, markers)
        row.markers_by_answer = [len(markers)]
        return row


def open_entities(config: EvalConfig, world: World) -> Index:
    """The config's index, made first if it names the documents. A collective."""
    path = config.index_path or (config.db_path and config.db_path.with_suffix(".index.safetensors"))
    if config.db_path is None and not (path and path.exists()):
        config.db.refuse("file_path", "must name the entities. The original's pickled vectors are not read.")
    if config.db_path is not None:
        templator = config.db_templator or "DocumentTemplator"
        form = _EntityFormat(templator, config.markers, (), 0, skipped_markers=config.skipped_markers)
        documents = Documents(config.db_path, _EntityRows(config.trained.vocabulary, form), ReadingFlags(), world)
        world.print(documents.description)
        ensure_index(path, config.trained, documents, world, "file.db.cache_file_path")
    return Index(path, config.trained)
