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
    """A document goes in between the training records' first pair of span tokens."""
    vocabulary, (opening, closing, *_) = trained.vocabulary, maker.form.spans or ("", "")
    drafts = [Draft(prompt, max_new_tokens) for prompt in prompts]
    sources: list[list[Hit]] = [[] for _ in prompts]

    def retrieve(number: int, draft: Draft, vector: Tensor) -> None:
        draft.is_done = len(sources[number]) == max_retrievals
        if not draft.is_done:
            sources[number] += index.search(vector[None], 1)[0]
            draft.ids += vocabulary.fill([opening, sources[number][-1].text, closing])
            draft.budget = max_new_tokens

    write(trained, drafts, maker.stop_ids, maker.marker_ids, retrieve)
    answers = []
    for draft, hits in zip(drafts, sources, strict=True):
        stretches: list[list[int]] = [[]]
        for id_ in draft.own_ids:
            if id_ in maker.marker_ids:
                stretches.append([])
            elif id_ not in maker.stop_ids:
                stretches[-1].append(id_)
        parts = [vocabulary.decode(ids).strip() + f" [{n + 1}]" * (n < len(hits)) for n, ids in enumerate(stretches)]
        answers.append(Answer(" ".join(parts).strip(), hits))
    return answers


def main(cfg: Config) -> None:
    if cfg.max_new_tokens < 1 or cfg.max_retrievals < 0:
        raise UserError("--max-new-tokens must be at least 1, and --max-retrievals at least 0.")
    trained = cfg.open_model()
    maker, index = trained.row_makers(cfg.workflow)[0], Index(cfg.index, trained)
    prompt = maker.prompt(split_template(cfg.input_template, "--input-template"), cfg.question, cfg.system)
    (result,) = answer(trained, maker, index, [prompt], cfg.max_new_tokens, cfg.max_retrievals)
    print(result.text)
    for number, hit in enumerate(result.sources, 1):
        print(f"\n[{number}] {hit.uid} (cosine {hit.cosine:.3f}): {hit.text}")


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse_flags(Config, __doc__))
