"""What a chat template takes and what it ignores, found by rendering small conversations.

A template drops what it does not know without a word, and training would then learn something else than the record.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

from tokenizers import Tokenizer

from common.errors import UserError
from recipes.shared.messages import AUDIO_MARK, IMAGE_MARK, VIDEO_MARK

Message = dict[str, Any]  # as chat templates take it: a role, and content as text or as a list of parts

# A Unicode non-character. Text is tokenised in pieces, cut here, so that the spelling of a token that gives a
# conversation its structure stays text when a user wrote it.
CUT = "\ufdd0"
# Under --former-token-rules, any special token with such a name counts as giving structure.
MEDIA_AND_LIMITS = re.compile(
    r"image|img|video|audio|vision|frame|row_\d+_col|of_?(text|turn)|^</?s>$|\b(bos|eos|pad|unk)\b", re.IGNORECASE
)
REASONING = re.compile("think|reason", re.IGNORECASE)  # templates write these too, but they belong to the answer

PROBE = "probe_text"
PROBE_TOOLS = [{"type": "function", "function": {"name": PROBE, "description": "a", "parameters": {"properties": {}}}}]
ADVICE = "Give --processor-path a template that has it, or leave it out of the record."


class TemplateRules:
    """`named_tokens` are the tokenizer's start, end and padding tokens.

    `marks` give structure too, although the template need not write them: those of media, and further end tokens.
    """

    def __init__(
        self,
        render: Callable[..., str],
        tokenizer: Tokenizer,
        named_tokens: Sequence[str],
        marks: Sequence[str] = (),
        guesses_by_name: bool = False,
    ) -> None:
        self.render, self.tokenizer, self.named_tokens = render, tokenizer, named_tokens
        self.marks, self.guesses_by_name = marks, guesses_by_name
        self._takes_parts = cache(self._probe_parts)
        self._shows = cache(self._probe_feature)

    def message(self, role: str, parts: list[dict[str, str]], extras: Any) -> Message:
        """With users' text protected, and its content in the form that the template reads."""
        parts = [part | {"text": self.protect(part["text"])} if "text" in part else part for part in parts]
        message = {"role": role, "content": self._content(role, parts)}
        for key, value in extras.items():
            message[key] = self.protect(value)
        if "tool_calls" in extras and parts == [_text_part("")]:
            message["content"] = ""  # templates test whether a call follows a remark, and a list of parts is true
        return message

    def require_shown(self, messages: list[Message], tools: Sequence[Any]) -> None:
        features = ["`tools`"] if tools else []
        for number, message in enumerate(messages):
            features += [f"`{key}`" for key in ("tool_calls", "reasoning_content") if key in message]
            if message["role"] == "tool":
                features.append("a tool's result")
            if message["role"] == "system":
                features.append("a system message after the start" if number else "a system message")
        for feature in features:
            if not self._shows(feature):
                raise UserError(f"it has {feature}, which this model's chat template does not take. {ADVICE}")

    def protect(self, value: Any) -> Any:
        """Put a CUT inside each structural token that a text spells, at any depth of a JSON value."""
        if isinstance(value, str):
            return self._structural_start.sub(rf"\1{CUT}", value)
        if isinstance(value, dict):
            return {self.protect(key): self.protect(inner) for key, inner in value.items()}
        return [self.protect(inner) for inner in value] if isinstance(value, list | tuple) else value

    @cached_property
    def structural_tokens(self) -> list[str]:
        """Turn and role markers, media placeholders, and the start, end and padding tokens."""
        chat = [self._saying(role, "a") for role in ("user", "assistant")]
        with_picture = [{"role": "user", "content": [{"type": "image"}]}, chat[1]]
        written = "".join(map(self._try, (chat, [self._saying("system", "a"), *chat], with_picture)))
        tokens = []
        for token in self.tokenizer.get_added_tokens_decoder().values():
            text = token.content
            is_written = text in written and text[:1] in "<[" and not REASONING.search(text)
            if self.guesses_by_name:
                is_mark = token.special and bool(MEDIA_AND_LIMITS.search(text))
            else:
                is_mark = text in (*self.marks, IMAGE_MARK, VIDEO_MARK, AUDIO_MARK)  # the last are those of a record
            if is_written or is_mark or text in self.named_tokens:
                tokens.append(text)
        return tokens

    @cached_property
    def structural_ids(self) -> frozenset[int]:
        added, structural = self.tokenizer.get_added_tokens_decoder(), set(self.structural_tokens)
        return frozenset(id_ for id_, token in added.items() if token.content in structural)

    @cached_property
    def added_ids(self) -> frozenset[int]:
        return frozenset(self.tokenizer.get_added_tokens_decoder())

    @cached_property
    def special_ids_in_text(self) -> frozenset[int]:
        """Those of the special tokens that a user's text may hold, such as the marks around a box."""
        added = self.tokenizer.get_added_tokens_decoder()
        return frozenset(id_ for id_, token in added.items() if token.special) - self.structural_ids

    @cached_property
    def _structural_start(self) -> re.Pattern[str]:
        """Matches the first character of any structural token."""
        starts = [f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in self.structural_tokens]
        return re.compile(f"({'|'.join(starts) or '(?!)'})")

    def _content(self, role: str, parts: list[dict[str, str]]) -> Any:
        if self._takes_parts(role) or any("text" not in part for part in parts):
            return parts
        return "".join(part["text"] for part in parts)

    def _saying(self, role: str, text: str) -> Message:
        return {"role": role, "content": self._content(role, [_text_part(text)])}

    def _probe_parts(self, role: str) -> bool:
        """The templates of text models take only text, and print or drop a list."""
        roles = {"system": ["system", "user"], "tool": ["user", "assistant", "tool"]}.get(role, ["user", "assistant"])
        for other_content in ([_text_part("a")], "a"):
            contents = [[_text_part(PROBE)] if one == role else other_content for one in roles]
            text = self._try([{"role": one, "content": content} for one, content in zip(roles, contents, strict=True)])
            if PROBE in text and f"'{PROBE}'" not in text and f'"{PROBE}"' not in text:
                return True
        return False

    def _probe_feature(self, feature: str) -> bool:
        question, answer = self._saying("user", "a"), self._saying("assistant", "a")
        system = self._saying("system", PROBE)

        def calling(name: str) -> Message:
            return answer | {"tool_calls": [{"type": "function", "function": {"name": name, "arguments": {}}}]}

        conversations = {
            "`tools`": [question, answer],
            "`tool_calls`": [question, calling(PROBE)],
            "`reasoning_content`": [question, answer | {"reasoning_content": PROBE}],
            "a tool's result": [question, calling("a"), self._saying("tool", PROBE)],
            "a system message": [system, question],
            "a system message after the start": [question, answer, system, question],
        }
        options = {"tools": PROBE_TOOLS} if feature == "`tools`" else {}
        return PROBE in self._try(conversations[feature], **options)

    def _try(self, messages: list[Message], **options: Any) -> str:
        """Empty if the template refuses them."""
        try:
            return self.render(messages, False, **options)
        except (UserError, TypeError, KeyError, AttributeError):  # the others come from a template in Python
            return ""


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
