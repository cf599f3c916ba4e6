"""A conversation as messages, each a role and a list of parts. Every form of record is turned into that here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.data.limits import MOST_PARTS, MOST_TEXT_CHARACTERS, as_text, require_at_most
from common.errors import UserError
from recipes.shared.media_paths import find_media

IMAGE_MARK = "<image>"
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Picture:
    path: Path


Part = Text | Picture


@dataclass(frozen=True)
class Message:
    role: str  # system, user or assistant
    parts: tuple[Part, ...]
    is_learnt: bool = False  # whether its tokens are targets


def pictures_in(messages: Sequence[Message]) -> list[Path]:
    return [part.path for message in messages for part in message.parts if isinstance(part, Picture)]


def message_from_text(role: str, text: str, pictures: Iterator[Path]) -> Message:
    """Each IMAGE_MARK takes the next of `pictures`. The assistant's messages are learnt."""
    parts: list[Part] = []
    for index, piece in enumerate(text.split(IMAGE_MARK)):
        if index > 0:
            parts.append(Picture(next(pictures)))
        if piece or not text:
            parts.append(Text(piece))
    return Message(role, tuple(parts), is_learnt=role == "assistant")


def parse_messages(record: Any, media_folders: list[Path]) -> list[Message]:
    """Takes `messages` with `role` and `content`, or LLaVA's `conversations` with `from` and `value`."""
    if not isinstance(record, dict):
        raise UserError("a record must be a JSON object with `messages` or `conversations`.")
    for key in ("video", "videos", "audio", "audios"):
        if record.get(key):
            raise UserError(f"it has `{key}`, but this recipe trains on text and pictures only.")
    listed = _one_of(record, "messages", "conversations")
    if not isinstance(listed, list) or not listed:
        raise UserError(f"it needs a list under `messages` or `conversations`; its keys are {list(record)}.")
    require_at_most(MOST_PARTS, len(listed), "messages")
    turns = [_role_and_text(message, index) for index, message in enumerate(listed)]
    require_at_most(MOST_TEXT_CHARACTERS, sum(len(text) for _, text in turns), "characters")

    roles = [role for role, _ in turns]
    if roles[0] != "system" and record.get("system"):  # ShareGPT keeps it beside the list
        turns.insert(0, ("system", as_text(record["system"], "the system message")))
    _require_taking_turns(roles)
    if any(IMAGE_MARK in text for role, text in turns if role != "user"):
        raise UserError(f"{IMAGE_MARK} may stand only in the user's messages.")

    names = _image_names(record)
    marks = sum(text.count(IMAGE_MARK) for _, text in turns)
    if marks != len(names):
        raise UserError(f"its text has {marks} {IMAGE_MARK}, but it lists {len(names)} images.")
    pictures = (find_media(name, media_folders) for name in names)
    return [message_from_text(role, text, pictures) for role, text in turns]


def _require_taking_turns(roles: list[str]) -> None:
    first = 1 if roles[0] == "system" else 0
    for index in range(first, len(roles)):
        expected = "user" if (index - first) % 2 == 0 else "assistant"
        if roles[index] != expected:
            raise UserError(f"message {index} is from the {roles[index]}, but it is the {expected}'s turn.")
    if roles[-1] != "assistant":
        raise UserError("the last message must be the assistant's.")


def _one_of(record: dict[str, Any], key: str, other_key: str) -> Any:
    """Tables exported to JSON give every row every column, so an empty value counts as absent."""
    values = [record[name] for name in (key, other_key) if record.get(name) not in (None, "", [])]
    if len(values) == 2 and values[0] != values[1]:
        raise UserError(f"it has both `{key}` and `{other_key}`. Keep one.")
    return values[0] if values else None


def _role_and_text(message: Any, index: int) -> tuple[str, str]:
    keys = ("role", "content") if isinstance(message, dict) and "role" in message else ("from", "value")
    if not isinstance(message, dict) or not all(key in message for key in keys):
        raise UserError(f"message {index} needs `role` and `content`, or `from` and `value`.")
    role, content = (message[key] for key in keys)
    if (known := ROLES.get(str(role).strip().lower())) is None:
        raise UserError(f"message {index} has the role {role!r}. Use system, user or assistant.")
    if isinstance(content, list):  # transformers' own form
        content = "".join(_part_as_text(part, index) for part in content)
    return known, as_text(content, f"message {index}")


def _part_as_text(part: Any, index: int) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in ("text", "image"):
        raise UserError(f"message {index} has a part that is neither text nor an image.")
    return IMAGE_MARK if kind == "image" else as_text(part.get("text"), f"message {index}")


def _image_names(record: dict[str, Any]) -> list[str]:
    names = _one_of(record, "images", "image")
    if not isinstance(names, list):
        names = [] if names is None else [names]
    if not all(isinstance(name, str) for name in names):
        raise UserError("`images` must be a path or a list of paths.")
    require_at_most(MOST_PARTS, len(names), "images")
    return names
