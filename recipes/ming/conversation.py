"""A conversation, which holds its messages and also shows them as questions and answers in plain text."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from recipes.shared.messages import IMAGE_MARK, Message, Text, message_from_text, parse_messages, pictures_in
from recipes.shared.messages import ROLES as ROLES  # a released name


class Turn(NamedTuple):
    question: str  # holds one IMAGE_MARK for each of `images`
    answer: str
    images: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    system: str | None = None
    # Set by `from_messages`. `dataclasses.replace` leaves it out, so a copy with other turns follows those.
    _messages: list[Message] = field(default_factory=list, init=False, compare=False, repr=False)

    @classmethod
    def from_messages(cls, messages: list[Message]) -> "Conversation":
        has_system = messages[0].role == "system"
        dialogue = messages[1:] if has_system else messages
        turns = []
        for question, answer in zip(dialogue[::2], dialogue[1::2], strict=True):
            turns.append(Turn(_as_text(question), _as_text(answer), tuple(pictures_in([question]))))
        conversation = cls(tuple(turns), system=_as_text(messages[0]) if has_system else None)
        conversation._messages.extend(messages)
        return conversation

    @property
    def images(self) -> list[Path]:
        return [path for turn in self.turns for path in turn.images]

    @property
    def messages(self) -> list[Message]:
        """What a chat format renders."""
        if self._messages:
            return list(self._messages)
        texts = [] if self.system is None else [("system", self.system)]
        for turn in self.turns:
            texts += [("user", turn.question), ("assistant", turn.answer)]
        pictures = iter(self.images)
        return [message_from_text(role, text, pictures) for role, text in texts]


def parse_conversation(record: Any, media_folders: list[Path]) -> Conversation:
    return Conversation.from_messages(parse_messages(record, media_folders))


def _as_text(message: Message) -> str:
    return "".join(part.text if isinstance(part, Text) else IMAGE_MARK for part in message.parts)
