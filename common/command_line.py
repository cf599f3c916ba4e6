"""The one place where a command line is read."""

import contextlib
import dataclasses
import io
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tyro

from common.errors import UserError, suggestion
from common.flag_help import format_help
from common.flags import BOOLEAN_WORDS, CommonFlags, HiddenSwitch, Switch, flag_name, notify

Flags = TypeVar("Flags")
SWITCH_TYPES = (bool, bool | None, Switch, HiddenSwitch)
FLAG = re.compile(r"--([\w-]+)(=.*)?", re.DOTALL)
LENGTH_FLAGS = {"train_iters", "epochs"}  # giving one overrides a default for either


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
