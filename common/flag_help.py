"""--help, from a dataclass of flags. A comment such as `# --- Data` heads the fields below it.

tyro groups only nested dataclasses, whose flags would all gain a prefix.
"""

import ast
import dataclasses
import inspect
import re
import shutil
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, get_args, get_origin

from common.flags import flag_name

HEADING = re.compile(r"^ +# --- (.+)$", re.MULTILINE)
HELP_COLUMN = 32
LAST = "For the original"  # flags that a newcomer can do without


class _Entry(NamedTuple):
    heading: str
    help: str


def format_help(cls: Any, description: str, switches: set[str], aliases: Mapping[str, str]) -> str:
    entries, headings = _read_source(cls)
    width, lines = min(max(shutil.get_terminal_size((110, 0)).columns, 70), 120), [description.strip()]
    for heading in headings:
        own = [one for one in dataclasses.fields(cls) if entries[one.name].heading == heading]
        if own := [one for one in own if "Suppress" not in str(one.type) or entries[one.name].help]:
            lines += ["", f"{heading}:"]
        for field in own:
            usage = "  " + _usage(field, field.name in switches)
            notes = [help_ := entries[field.name].help, "" if "Default:" in help_ else _default(field)]
            notes += [f"Also --{theirs}." for theirs, ours in aliases.items() if ours == field.name]
            text = textwrap.wrap(" ".join(filter(None, notes)), width - HELP_COLUMN, break_on_hyphens=False)
            first = [usage.ljust(HELP_COLUMN) + text.pop(0)] if text and len(usage) < HELP_COLUMN - 1 else [usage]
            lines += first + [" " * HELP_COLUMN + line for line in text]
    return "\n".join(lines)


def _read_source(cls: Any) -> tuple[dict[str, _Entry], list[str]]:
    """Each field's heading and docstring, and the headings in order: the base class's first, then a subclass's own."""
    entries = {field.name: _Entry("Options", "") for field in dataclasses.fields(cls)}
    placed: set[str] = set()
    headings: list[str] = []
    for owner in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        source, own = "", []
        with suppress(OSError, TypeError):  # a class typed at a prompt has none
            source = textwrap.dedent(inspect.getsource(owner))  # type: ignore[arg-type]
        body = ast.parse(source).body[0].body if source else []  # type: ignore[attr-defined]
        for node, following in zip(body, [*body[1:], None], strict=False):
            if isinstance(node, ast.AnnAssign) and (name := ast.unparse(node.target)) in entries:
                above = HEADING.findall("\n".join(source.splitlines()[: node.lineno]))
                heading = entries[name].heading if name in placed else (above or ["Options"])[-1]
                text = getattr(following.value, "value", "") if isinstance(following, ast.Expr) else ""
                entries[name] = _Entry(heading, " ".join(text.split()) or entries[name].help)
                placed.add(name)
                own.append(heading)
        headings = [*headings[:1], *(one for one in own if one not in headings), *headings[1:]]
    return entries, sorted(dict.fromkeys([*headings, "Options"]), key=lambda one: one.startswith(LAST))


def _usage(field: dataclasses.Field, is_switch: bool) -> str:
    flag, kind = flag_name(field.name), str(field.type)
    if "Positional" in kind:
        return _choices(field.type) or field.name.upper()
    if is_switch:
        return flag + " {true,false}" * (field.default is True)
    names = {"Path": "PATH", "float": "X", "int": "N"}
    value = _choices(field.type) or next((name for word, name in names.items() if word in kind), "TEXT")
    return f"{flag} {value}" + " ..." * ("tuple" in kind or "dict" in kind)


def _choices(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "{" + ",".join(map(str, get_args(kind))) + "}"
    return next(filter(None, map(_choices, get_args(kind))), "")


def _default(field: dataclasses.Field) -> str:
    value = field.default
    if value is dataclasses.MISSING:
        return "Required." if field.default_factory is dataclasses.MISSING else ""
    if value is None or value is False or value == ():
        return ""
    return f"Default: {' '.join(value) if isinstance(value, tuple) else 'true' if value is True else value}."
