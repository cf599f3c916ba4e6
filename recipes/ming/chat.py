"""From a conversation to tokens and targets. Each model family supplies its template and pictures."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from tokenizers import Tokenizer
from torch import Tensor

from common.errors import UserError
from recipes.ming.conversation import IMAGE_MARK, Conversation, Turn
from recipes.shared.images import image_size
from recipes.shared.qwen_tower import TowerInputs

# A Unicode non-character. Text is tokenised in pieces, cut here, so that a special token's
# spelling in a user's text stays text.
CUT = "\ufdd0"

Message = dict[str, Any]  # as chat templates take it: a role, and content as a list of parts


@dataclass(frozen=True)
class Sample:
    ids: list[int]
    is_target: list[bool]  # lined up with `ids`, not shifted
    images: list[Path]
    is_shortened: bool = False
    number: int | None = None  # in the data set that loaded it


class ChatFormat(ABC):
    image_mark: str  # what `render` writes for a picture
    image_token_id: int  # the token whose embedding a picture's vectors replace
    upright = True  # whether the model's own pipeline applies a camera's recorded rotation

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.tokenizer = tokenizer
        special = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
        self._special_start = re.compile(f"(?=(?:{'|'.join(map(re.escape, special))}))(.)", re.DOTALL)

    @abstractmethod
    def render(self, messages: list[Message], add_generation_prompt: bool) -> str: ...

    @abstractmethod
    def image_text(self, height: int, width: int) -> str:
        """What replaces `image_mark` for a picture of this size."""

    @abstractmethod
    def tower_inputs(self, images: list[Image]) -> tuple[TowerInputs, int]:
        """The tower's keyword arguments, and how many vectors it will give for them.

        With no images: a small blank one, for a rank that must run the tower with its peers.
        """

    def positions(self, samples: Sequence[Sequence[int]], images: TowerInputs | None) -> Tensor:
        """Rotary positions of packed samples: (axes, tokens)."""
        return torch.cat([torch.arange(len(ids)) for ids in samples])[None]

    def encode(self, conversation: Conversation, max_length: int, last_turn_only: bool = False) -> Sample:
        """Drop the oldest turns, then the answer's tail, to fit. If no target is left, nothing is cut."""
        sample = self._encode_whole(conversation, last_turn_only)
        if len(sample.ids) <= max_length:
            return sample

        def without_first(count: int) -> Sample:
            return self._encode_whole(replace(conversation, turns=conversation.turns[count:]), last_turn_only)

        droppable = range(len(conversation.turns) - 1)
        sample = without_first(bisect_left(droppable, True, key=lambda n: len(without_first(n).ids) <= max_length))
        if not any(sample.is_target[:max_length]):
            return replace(sample, is_target=[False] * len(sample.ids))
        return Sample(sample.ids[:max_length], sample.is_target[:max_length], sample.images, is_shortened=True)

    def encode_prompt(self, conversation: Conversation) -> Sample:
        """Everything before the last answer, token for token as in training."""
        whole = self._encode_whole(conversation, last_turn_only=True)
        length = whole.is_target.index(True)
        return Sample(whole.ids[:length], whole.is_target[:length], whole.images)

    @cached_property
    def end_of_turn_id(self) -> int:
        return self._encode_whole(Conversation((Turn("a", "b"),)), last_turn_only=True).ids[-1]

    def _encode_whole(self, conversation: Conversation, last_turn_only: bool) -> Sample:
        messages = [] if conversation.system is None else [self._message("system", conversation.system)]
        spans = []  # for each supervised turn: the text before its answer, and the text through it
        for number, turn in enumerate(conversation.turns, 1):
            messages += [self._message("user", turn.question), self._message("assistant", turn.answer)]
            if not last_turn_only or number == len(conversation.turns):
                # A template may put a newline after the end-of-turn token, where generation has stopped.
                spans.append((self.render(messages[:-1], True), self.render(messages, False).rstrip()))

        text = spans[-1][1]
        if text.count(self.image_mark) != len(conversation.images):
            raise UserError(f"the chat template does not write {self.image_mark} once for each image.")
        image_texts = (self._image_text_of(path) for path in conversation.images)
        ids: list[int] = []
        is_target: list[bool] = []
        done = 0
        for before, through in spans:
            if not (through.startswith(before) and text.startswith(through)):
                raise UserError(
                    "the chat template rewrites earlier text as the conversation grows, so the answers "
                    "cannot be found in it. Try --last-turn-only, or another template by --processor-path."
                )
            prompt = re.sub(re.escape(self.image_mark), lambda _: next(image_texts), text[done : len(before)])
            for piece, is_answer in ((prompt, False), (through[len(before) :], True)):
                piece_ids = self._tokenize(piece)
                ids += piece_ids
                is_target += [is_answer] * len(piece_ids)
            done = len(through)
        return Sample(ids, is_target, conversation.images)

    def _message(self, role: str, text: str) -> Message:
        parts: list[dict[str, str]] = []
        for index, piece in enumerate(text.split(IMAGE_MARK)):
            if index:
                parts.append({"type": "image"})
            if piece or not text:
                parts.append({"type": "text", "text": self._special_start.sub(rf"\1{CUT}", piece)})
        return {"role": role, "content": parts}

    def _image_text_of(self, path: Path) -> str:
        height, width = image_size(path, self.upright)
        try:
            return self.image_text(height, width)
        except ValueError as error:
            raise UserError(f"{path} ({width}x{height}): {error}") from None

    def _tokenize(self, text: str) -> list[int]:
        return [id_ for piece in text.split(CUT) for id_ in self.tokenizer.encode(piece, add_special_tokens=False).ids]
