"""Ask a trained model a question. At each marker it retrieves a document, reads it and writes on.

python -m recipes.onegen.ask --load runs/mine --index db.safetensors --question "Who kept the lamp?"
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from common.command_line import parse_flags
from common.errors import UserError, exit_on_user_error
from recipes.onegen.rows import RowMaker, split_template
from recipes.onegen.search import Hit, Index
from recipes.onegen.tool_flags import ModelFlags
from recipes.onegen.trained import TrainedModel
from recipes.onegen.writer import Draft, write


@dataclass
class Config(ModelFlags):
    index: Path
    """From python -m recipes.onegen.index."""
    question: str
    """What to ask."""
    input_template: str = "{input}"
    """The user's message around the question, as the training records have it."""
    system: str | None = None
    """A system message."""
    max_new_tokens: int = 256
    """Before the first document, and after each."""
    max_retrievals: int = 5
    """At a further marker, the answer ends."""


class Answer(NamedTuple):
    text: str  # the model's own words, with [n] where it read source n
    sources: list[Hit]


def answer(
    trained: TrainedModel,
    maker: RowMaker,
    index: Index,
    prompts: Sequence[list[int]],
    max_new_tokens: int = 256,
    max_retrievals: int = 5,
) -> list[Answer]:
    """Each retrieved document is inserted between the training records' first pair of span tokens."""
    opening, closing = maker.form.spans[:2] or ("", "")
    drafts = [Draft(prompt, max_new_tokens) for prompt in prompts]
    sources: list[list[Hit]] = [[] for _ in prompts]

    def retrieve(number: int, draft: Draft, vector: Tensor) -> None:
        draft.is_done = len(sources[number]) == max_retrievals
        if not draft.is_done:
            (hits,) = index.search(vector[None], count=1)
            sources[number] += hits
            draft.ids += trained.vocabulary.fill([opening, sources[number][-1].text, closing])
            draft.budget = max_new_tokens

    write(trained, drafts, maker.stop_ids, pause_ids=maker.marker_ids, on_pause=retrieve)
    answers = []
    for draft, hits in zip(drafts, sources, strict=True):
        text = _text_with_citations(trained, maker, draft.own_ids, source_count=len(hits))
        answers.append(Answer(text, hits))
    return answers


def _text_with_citations(trained: TrainedModel, maker: RowMaker, ids: list[int], source_count: int) -> str:
    """Decodes what the model wrote, with [n] in place of the marker that retrieved source n."""
    between_markers: list[list[int]] = [[]]
    for id_ in ids:
        if id_ in maker.marker_ids:
            between_markers.append([])
        elif id_ not in maker.stop_ids:
            between_markers[-1].append(id_)
    parts = []
    for number, part_ids in enumerate(between_markers, 1):
        citation = f" [{number}]" if number <= source_count else ""
        parts.append(trained.vocabulary.decode(part_ids).strip() + citation)
    return " ".join(parts).strip()


def main(cfg: Config) -> None:
    if cfg.max_new_tokens < 1 or cfg.max_retrievals < 0:
        raise UserError("--max-new-tokens must be at least 1, and --max-retrievals at least 0.")
    trained = cfg.open_model()
    maker, _ = trained.row_makers(cfg.workflow)
    index = Index(cfg.index, trained)
    template = split_template(cfg.input_template, "--input-template")
    prompt = maker.prompt(template, cfg.question, cfg.system)
    (result,) = answer(trained, maker, index, [prompt], cfg.max_new_tokens, cfg.max_retrievals)
    print(result.text)
    for number, hit in enumerate(result.sources, 1):
        print(f"\n[{number}] {hit.uid} (cosine {hit.cosine:.3f}): {hit.text}")


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse_flags(Config, __doc__))
