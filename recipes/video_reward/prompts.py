"""The text that follows the video: ours, or from the user's file."""

import ast
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from common.data.text_files import read_text
from common.errors import UserError
from recipes.shared.settings import Settings

TemplateType = Literal["none", "simple", "video_score", "detailed", "detailed_special"]

PROMPT_SLOT = "{text_prompt}"
REWARD_TOKEN = re.compile(r"<\|[^|\n]+_reward\|>")
SEVERAL = {
    "name": "overall performance({names})",
    "separator": ", ",
    "description": "the overall performance of the video",
}
# The names in VideoAlign's prompt_template.py.
CONSTANTS = {
    "simple": "SIMPLE_PROMPT",
    "video_score": "VIDEOSCORE_QUERY_PROMPT",
    "detailed": "DETAILED_PROMPT",
    "detailed_special": "DETAILED_PROMPT_WITH_SPECIAL_TOKEN",
}

RUBRICS = {
    "VQ": ("look", "whether single frames are sharp, well lit and free of noise, warped shapes and other artefacts"),
    "MQ": ("movement", "whether things move smoothly and plausibly, and keep their shape from frame to frame"),
    "TA": ("faithfulness", "whether the subjects, actions, setting and style are those that were asked for"),
}
BLIND_TO_THE_PROMPT = ("VQ", "MQ")
REQUEST = f'The clip was made from this request: "{PROMPT_SLOT}"\n'


def reward_token(dimension: str) -> str:
    return f"<|{dimension}_reward|>"


def build_template(kind: TemplateType, dimensions: Sequence[str], file: Path | None) -> list[str]:
    """The text, split at each place for the clip's prompt. So braces in a prompt are only text."""
    if file is None or kind == "none":
        return _our_template(kind, dimensions).split(PROMPT_SLOT)
    settings = Settings(file, _parse_python(file)) if file.suffix == ".py" else Settings.read(file)
    template, described = (
        settings.section("templates").get(kind, str),
        settings.section("dimensions", is_required=False),
    )
    if not re.search(r"\{dimension_(name|description)\}", template):
        return template.split(PROMPT_SLOT)
    entries = [described.section(name) for name in dimensions]
    slots = {key: entries[0].get(key, str) for key in ("name", "description")}
    if len(entries) > 1:
        several = settings.section("several_dimensions", is_required=False)
        name, separator, description = (several.get(key, str, default) for key, default in SEVERAL.items())
        names = separator.join(entry.get("name", str) for entry in entries)
        slots = {"name": name.replace("{names}", names), "description": description}
    parts = template.split(PROMPT_SLOT)
    return [re.sub(r"\{dimension_(name|description)\}", lambda slot: slots[slot[1]], part) for part in parts]


def _our_template(kind: TemplateType, dimensions: Sequence[str]) -> str:
    rubrics = {
        one: RUBRICS.get(one, (one.replace("_", " "), "how good the clip is in this respect")) for one in dimensions
    }
    names = ", ".join(name for name, _ in rubrics.values())
    if kind == "none":
        return PROMPT_SLOT
    if kind in ("simple", "video_score"):
        scale = " from 1 (poor) to 5 (flawless)" * (kind == "video_score")
        return f"{REQUEST}Rate it{scale} for: {names}."
    lines = {
        one: f"Its {name}: {rubric}." + f" Rating: {reward_token(one)}" * (kind == "detailed_special") + "\n"
        for one, (name, rubric) in rubrics.items()
    }
    # A reward token sees only what comes before it.
    blind = "".join(line for one, line in lines.items() if one in BLIND_TO_THE_PROMPT)
    others = "".join(line for one, line in lines.items() if one not in BLIND_TO_THE_PROMPT)
    return f"Judge this generated clip, one aspect at a time.\n{blind}{REQUEST}{others}"


def _parse_python(file: Path) -> Mapping[str, Any]:
    """Its constants, from the syntax tree. Nothing in the file runs."""
    constants: dict[str, Any] = {}
    try:
        for node in ast.parse(read_text(file)).body:
            if isinstance(node, ast.Assign) and isinstance(name := node.targets[0], ast.Name):
                is_wanted = name.id in (*CONSTANTS.values(), "DIMENSION_DESCRIPTIONS")
                constants |= {name.id: ast.literal_eval(node.value)} if is_wanted else {}
        described = constants.get("DIMENSION_DESCRIPTIONS", {}).items()
        dimensions = {key: {"name": name, "description": description} for key, (name, description) in described}
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{file} must give its templates and descriptions as plain constants ({error}).") from None
    return {"templates": {kind: constants.get(name) for kind, name in CONSTANTS.items()}, "dimensions": dimensions}
