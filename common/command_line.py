"""The one place where a command line is read, and where --help is made from a dataclass of flags.

A comment such as `# --- Data` heads the fields below it. tyro groups only nested dataclasses.
"""

import ast
import contextlib
import dataclasses
import inspect
import io
import re
import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin

import tyro

from common.errors import UserError, suggestion
from common.flags import BOOLEAN_WORDS, CommonFlags, HiddenSwitch, Switch, flag_name, notify

Flags = TypeVar("Flags")
SWITCH_TYPES = (bool, bool | None, Switch, HiddenSwitch)
FLAG = re.compile(r"--([\w-]+)(=.*)?", re.DOTALL)
LENGTH_FLAGS = {"train_iters", "epochs"}  # giving one overrides a default for either
HEADING = re.compile(r"^ +# --- (.+)$", re.MULTILINE)
HELP_COLUMN = 32
LAST = "For the original"  # flags that a newcomer can do without


def parse_flags(
    cls: type[Flags],
    description: str | None = None,
    demo_defaults: Mapping[str, Any] | None = None,
    args: Sequence[str] | None = None,
) -> Flags:
    """Fill a dataclass from the command line. Under --demo, `demo_defaults` replace its defaults."""
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    aliases = getattr(cls, "flag_aliases", {})
    args = [_our_spelling(arg, aliases) for arg in (sys.argv[1:] if args is None else args)]
    given = {name for name in fields if any(arg.partition("=")[0] == flag_name(name) for arg in args)}
    switch_names = {name for name in fields if fields[name].type in SWITCH_TYPES}
    if {"-h", "--help"} & set(args):
        notify(format_help(cls, description or "", switch_names, aliases))
        sys.exit(0)
    _refuse_unknown(args, [*map(flag_name, fields), *map(flag_name, aliases)])
    args, switches = _take_switches(args, {flag_name(name): name for name in switch_names})
    try:
        # Every rank parses, so a complaint must go the way of every UserError to be printed once.
        with contextlib.redirect_stderr(complaint := io.StringIO()):
            flags = tyro.cli(cls, args=args, config=(tyro.conf.FlagCreatePairsOff,))
    except SystemExit:
        raise UserError(f"cannot read the command line.\n{complaint.getvalue().rstrip()}") from None
    vars(flags).update(switches)
    _expand_tildes(flags)
    if isinstance(flags, CommonFlags):
        given |= LENGTH_FLAGS if given & LENGTH_FLAGS else set()
        _fill_in(flags, (demo_defaults or {}) if flags.demo else {}, given)
        implied = flags.other_defaults(given)
        _fill_in(flags, implied, given)
        flags.validate()
    return flags


def _fill_in(flags: CommonFlags, defaults: Mapping[str, Any], given: set[str]) -> None:
    vars(flags).update({name: value for name, value in defaults.items() if name not in given})
    _expand_tildes(flags)


def _expand_tildes(flags: Any) -> None:
    """A shell leaves the tilde in --flag=~/x alone."""
    vars(flags).update({name: value.expanduser() for name, value in vars(flags).items() if isinstance(value, Path)})


def _our_spelling(arg: str, aliases: Mapping[str, str]) -> str:
    if not (flag := FLAG.fullmatch(arg)):
        return arg
    name = flag[1].replace("-", "_")
    return flag_name(aliases.get(name, name)) + (flag[2] or "")


def _refuse_unknown(args: Sequence[str], known: Sequence[str]) -> None:
    names = [f"--{flag[1]}" for arg in args if (flag := FLAG.fullmatch(arg))]
    hints = {name: suggestion(name, known, likeness=0.7) or " See --help." for name in names if name not in known}
    if hints:
        raise UserError("\n".join(f"there is no flag {name}.{hint}" for name, hint in hints.items()))


def _take_switches(args: Sequence[str], switches: Mapping[str, str]) -> tuple[list[str], dict[str, bool]]:
    """Launch scripts often say `--flag True` or `--flag=false`, where tyro wants the flag or nothing."""
    others, values, pending = [], {}, list(args)
    while pending:
        arg = pending.pop(0)
        name, _, value = arg.partition("=")
        if name not in switches:
            others.append(arg)
            continue
        if not value and pending and pending[0].lower() in BOOLEAN_WORDS:
            value = pending.pop(0)
        if value and value.lower() not in BOOLEAN_WORDS:
            raise UserError(f"{name} takes true or false, not {value!r}.")
        values[switches[name]] = not value or BOOLEAN_WORDS[value.lower()]
    return others, values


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
        with contextlib.suppress(OSError, TypeError):  # a class typed at a prompt has none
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
