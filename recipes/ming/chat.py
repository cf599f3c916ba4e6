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
from recipes.ming.conversation import Conversation, Turn
from recipes.shared.images import image_size
from recipes.shared.messages import Message as ChatMessage
from recipes.shared.messages import Picture, pictures_in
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
        # Matches the first character of any special token's spelling. A CUT is put after it.
        any_special = "|".join(map(re.escape, special))
        self._special_start = re.compile(f"(?=(?:{any_special}))(.)", re.DOTALL)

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
        """To fit, the oldest turns are dropped, and then the answer's tail. If no target is left, nothing is cut."""
        messages = _messages_to_learn(conversation, last_turn_only)
        sample = self._encode_whole(messages)
        if len(sample.ids) <= max_length:
            return sample

        questions = [index for index, message in enumerate(messages) if message.role == "user"]
        system = messages[: questions[0]]

        def starting_at(question: int) -> Sample:
            return self._encode_whole(system + messages[question:])

        def fits(question: int) -> bool:
            return len(starting_at(question).ids) <= max_length

        # Keep the longest tail of the conversation that fits, or else the last turn alone.
        dropped = bisect_left(questions[:-1], True, key=fits)
        sample = starting_at(questions[dropped])
        if not any(sample.is_target[:max_length]):
            return replace(sample, is_target=[False] * len(sample.ids))
        return Sample(sample.ids[:max_length], sample.is_target[:max_length], sample.images, is_shortened=True)

    def encode_prompt(self, conversation: Conversation) -> Sample:
        """Everything before the last answer, token for token as in training."""
        whole = self._encode_whole(_messages_to_learn(conversation, last_turn_only=True))
        length = whole.is_target.index(True)
        return Sample(whole.ids[:length], whole.is_target[:length], whole.images)

    @cached_property
    def end_of_turn_id(self) -> int:
        return self._encode_whole(Conversation((Turn("a", "b"),)).messages).ids[-1]

    def _encode_whole(self, messages: list[ChatMessage]) -> Sample:
        for_template = [self._for_template(message) for message in messages]
        spans = []  # for each message that is learnt: the text before it, and the text through it
        for index, message in enumerate(messages):
            if message.is_learnt:
                before = self.render(for_template[:index], True)  # with the generation prompt
                through = self.render(for_template[: index + 1], False)
                # A template may put a newline after the end-of-turn token, where generation has stopped.
                spans.append((before, through.rstrip()))

        _, text = spans[-1]  # the whole conversation, through its last answer
        pictures = pictures_in(messages)
        if text.count(self.image_mark) != len(pictures):
            raise UserError(f"the chat template does not write {self.image_mark} once for each image.")
        image_texts = (self._image_text_of(path) for path in pictures)
        ids: list[int] = []
        is_target: list[bool] = []
        done = 0  # characters of `text` that are tokenised so far
        for before, through in spans:
            if not (through.startswith(before) and text.startswith(through)):
                raise UserError(
                    "the chat template rewrites earlier text as the conversation grows, so the answers "
                    "cannot be found in it. Try --last-turn-only, or another template by --processor-path."
                )
            prompt = re.sub(re.escape(self.image_mark), lambda _: next(image_texts), text[done : len(before)])
            answer = through[len(before) :]
            for piece, is_answer in ((prompt, False), (answer, True)):
                piece_ids = self._tokenize(piece)
                ids += piece_ids
                is_target += [is_answer] * len(piece_ids)
            done = len(through)
        return Sample(ids, is_target, pictures)

    def _for_template(self, message: ChatMessage) -> Message:
        content = []
        for part in message.parts:
            if isinstance(part, Picture):
                content.append({"type": "image"})
            else:
                content.append({"type": "text", "text": self._special_start.sub(rf"\1{CUT}", part.text)})
        return {"role": message.role, "content": content}

    def _image_text_of(self, path: Path) -> str:
        height, width = image_size(path, self.upright)
        try:
            return self.image_text(height, width)
        except ValueError as error:
            raise UserError(f"{path} ({width}x{height}): {error}") from None

    def _tokenize(self, text: str) -> list[int]:
        ids = []
        for piece in text.split(CUT):
            ids += self.tokenizer.encode(piece, add_special_tokens=False).ids
        return ids


def _messages_to_learn(conversation: Conversation, last_turn_only: bool) -> list[ChatMessage]:
    *earlier, last = conversation.messages
    if last_turn_only:
        earlier = [replace(message, is_learnt=False) for message in earlier]
    return [*earlier, last]
