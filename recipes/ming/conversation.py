"""One record of the user's file, checked and brought into one form."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from common.data.limits import MOST_PARTS, MOST_TEXT_CHARACTERS, as_text, require_at_most
from common.data.media_paths import find_media
from common.errors import UserError

IMAGE_MARK = "<image>"
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}


class Turn(NamedTuple):
    question: str  # holds one IMAGE_MARK for each of `images`
    answer: str
    images: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    system: str | None = None

    @property
    def images(self) -> list[Path]:
        return [path for turn in self.turns for path in turn.images]


def parse_conversation(record: Any, media_folders: list[Path]) -> Conversation:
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
    messages = [_parse_message(message, index) for index, message in enumerate(listed)]
    require_at_most(MOST_TEXT_CHARACTERS, sum(len(text) for _, text in messages), "characters")

    first = 1 if messages[0][0] == "system" else 0
    system = messages[0][1] if first else record.get("system") or None  # ShareGPT keeps it beside the list
    if system is not None:
        system = as_text(system, "the system message")
    for index, (role, _) in enumerate(messages[first:], first):
        if role != (expected := ("user", "assistant")[(index - first) % 2]):
            raise UserError(f"message {index} is from the {role}, but it is the {expected}'s turn.")
    if messages[-1][0] != "assistant":
        raise UserError("the last message must be the assistant's.")

    questions, answers = ([text for _, text in messages[start::2]] for start in (first, first + 1))
    if any(IMAGE_MARK in text for text in [system or "", *answers]):
        raise UserError(f"{IMAGE_MARK} may stand only in the user's messages.")
    names = _image_names(record)
    if (marks := sum(question.count(IMAGE_MARK) for question in questions)) != len(names):
        raise UserError(f"its text has {marks} {IMAGE_MARK}, but it lists {len(names)} images.")
    paths = (find_media(name, media_folders) for name in names)
    turns = [
        Turn(question, answer, tuple(next(paths) for _ in range(question.count(IMAGE_MARK))))
        for question, answer in zip(questions, answers, strict=True)
    ]
    return Conversation(tuple(turns), system)


def _one_of(record: dict[str, Any], key: str, other_key: str) -> Any:
    """Tables exported to JSON give every row every column, so an empty value counts as absent."""
    first, second = (None if record.get(name) in (None, "", []) else record[name] for name in (key, other_key))
    if first is not None and second is not None and first != second:
        raise UserError(f"it has both `{key}` and `{other_key}`. Keep one.")
    return second if first is None else first


def _parse_message(message: Any, index: int) -> tuple[str, str]:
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
    names = [] if names is None else names if isinstance(names, list) else [names]
    if not all(isinstance(name, str) for name in names):
        raise UserError("`images` must be a path or a list of paths.")
    require_at_most(MOST_PARTS, len(names), "images")
    return names
