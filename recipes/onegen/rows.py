"""From a conversation to a row of tokens, with its targets and its retrieval positions."""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from string import Formatter

import numpy as np

from common.errors import UserError
from common.pretrained.vocabulary import Vocabulary
from recipes.onegen.templators import Conversation, find_templator


@dataclass(frozen=True)
class RowFormat:
    templator: str
    markers: tuple[str, ...]
    spans: tuple[str, ...]  # opening token, closing token, opening token, ...
    max_length: int
    append_eos: bool = False


@dataclass
class Row:
    ids: np.ndarray
    is_target: np.ndarray  # token i is predicted from position i - 1
    markers: list[int]  # positions, of those that survive the cut
    markers_by_answer: list[int] = field(default_factory=list)  # counts, before the cut
    remarks: list[str] = field(default_factory=list)


def unsupervised_row(ids: list[int], markers: list[int]) -> Row:
    return Row(np.array(ids), np.zeros(len(ids), bool), markers)


def split_template(template: str, origin: str, slot: str = "input") -> tuple[str, str]:
    """The text before and after the one slot of a Python format string. Nothing in it is evaluated."""
    sides = [""]
    with suppress(ValueError):
        for text, name, _, _ in Formatter().parse(template):
            sides[-1] += text
            sides += [] if name is None else [""] if name == slot else ["", ""]
        if len(sides) == 2:
            return sides[0], sides[1]
    raise UserError(f"{origin} must hold {{{slot}}} once. Write any other brace twice.")


class RowMaker:
    """`origins` name where the user gave the templator, the markers and the spans."""

    def __init__(self, vocabulary: Vocabulary, form: RowFormat, origins: tuple[str, ...] = ("a setting",) * 3) -> None:
        self.vocabulary, self.form = vocabulary, form
        try:
            self.templator = find_templator(form.templator, vocabulary.tokenizer)
        except UserError as error:
            raise UserError(f"{origins[0]}: {error}") from None
        remedy = "Add it to special_token_list, or to --new-tokens, where a description must follow each token."
        self.marker_ids = [vocabulary.id_of(token, origins[1], remedy) for token in form.markers]
        span_ids = [vocabulary.id_of(token, origins[2], remedy) for token in form.spans]
        self.closers = dict(zip(span_ids[::2], span_ids[1::2], strict=True))
        self.ending = vocabulary.encode(self.templator.segments(Conversation(None, ["", ""]))[1].strip())
        if form.append_eos and vocabulary.eos is None:
            raise UserError("--append-eos needs a tokenizer with an end token.")

    @property
    def stop_ids(self) -> set[int]:
        is_one_token = len(self.ending) == 1  # or the templator spells another model's end of turn
        return self.vocabulary.stop_ids | set(self.ending if is_one_token else [])

    def make(self, conversation: Conversation, with_remarks: bool = False) -> Row:
        segments = self.templator.segments(conversation)
        pieces = [self.vocabulary.encode(text) for text in segments]
        remarks = self._remarks(conversation, segments, pieces) if with_remarks else []
        if self.form.append_eos and len(pieces) % 2 == 0 and not self.stop_ids.intersection(pieces[-1][-1:]):
            pieces[-1].append(self.vocabulary.eos)

        ids: list[int] = []
        is_target, markers, counts = [], [], []
        for number, piece in enumerate(pieces):
            is_target += self._outside_spans(piece) if number % 2 else [False] * len(piece)
            if number % 2:
                found = [len(ids) + n for n, id_ in enumerate(piece) if id_ in self.marker_ids]
                markers += found
                counts.append(len(found))
            ids += piece
        if not ids:
            raise UserError("its messages are empty.")
        for position in (-1, *markers):  # a marker's state is a search vector, so it predicts nothing
            is_target[position + 1 : position + 2] = [False] * (position + 1 < len(ids))

        limit = self.form.max_length
        remarks += ["cut"] * (len(ids) > limit)
        kept = [position for position in markers if position < limit]
        return Row(np.array(ids[:limit]), np.array(is_target[:limit]), kept, counts, remarks)

    def prompt_around(self, template: tuple[str, str], system: str | None = None) -> tuple[str, str]:
        """A whole prompt's text before and after the input, from the user message's."""
        before, _, after = self.templator.segments(Conversation(system, ["\0".join(template)]))[0].partition("\0")
        return before, after

    def prompt(self, template: tuple[str, str], text: str, system: str | None = None) -> list[int]:
        before, after = self.prompt_around(template, system)
        if not (ids := self.vocabulary.fill([before, text, after])):
            raise UserError("the prompt is empty.")
        return ids

    def show(self, row: Row) -> str:
        tokens = zip(row.ids.tolist(), row.is_target.tolist(), strict=True)
        runs = [(is_target, [id_ for id_, _ in run]) for is_target, run in groupby(tokens, lambda token: token[1])]
        return "".join(("[[{}]]" if is_target else "{}").format(self.vocabulary.decode(ids)) for is_target, ids in runs)

    def _outside_spans(self, ids: list[int]) -> list[bool]:
        is_outside, closer = [], None
        for id_ in ids:
            is_outside.append(closer is None and id_ not in self.closers)
            closer = self.closers.get(id_) if closer is None else None if id_ == closer else closer
        if closer is not None:
            raise UserError(f"an answer opens a span that no {self.vocabulary.decode([closer])} closes.")
        return is_outside

    def _remarks(self, conversation: Conversation, segments: list[str], pieces: list[list[int]]) -> list[str]:
        ids = [id_ for piece in pieces for id_ in piece]
        remarks = {
            "joined": self.vocabulary.encode("".join(segments)) != ids,
            "system": conversation.system is not None and not self.templator.system,
            "endless": not self.form.append_eos and not self.stop_ids.intersection(ids[-1:]),
        }
        return [name for name, applies in remarks.items() if applies]
