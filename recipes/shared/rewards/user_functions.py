"""Importing the function that a flag names as file.py:function or module:function."""

import importlib
import inspect
import runpy
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from common.data.script_files import PACKAGES, PROJECT, named_by_flags
from common.distributed.progress import say
from common.errors import UserError, suggestion
from common.files import file_stamp
from recipes.shared.rewards.watchdog import SECONDS_UNTIL_NAMED

NOT_THE_USERS = [
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
    *(PROJECT / package for package in PACKAGES),
]


def import_function(flag: str, module: str, name: str, arguments: Sequence[str]) -> Callable[..., Any]:
    """The function must take `arguments` by position. The run's source/ keeps a copy of its file."""
    namespace = _import(flag, module)
    function = namespace.get(name)
    if not callable(function):
        functions = [key for key, value in namespace.items() if callable(value)]
        raise UserError(f"{flag}: {module} has no function {name}.{suggestion(name, functions)}")
    if inspect.iscoroutinefunction(function):
        raise UserError(f"{flag}: {name} is async. Name a plain function that calls it through asyncio.run.")
    try:
        signature = inspect.signature(function)
    except ValueError:  # a compiled function may not tell
        return function
    try:
        signature.bind(*arguments)
    except TypeError:
        wanted = f"{name}({', '.join(arguments)})"
        advice = " For a function of TRL's, see docs/rewards.md." if "completions" in signature.parameters else ""
        raise UserError(f"{flag}: {module} defines {name}{signature}, but it is called as {wanted}.{advice}") from None
    return function


def describe_error(error: BaseException) -> str:
    """The error, and the last line of the user's own code that it passed through."""
    description = f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) and error.filename and Path(error.filename).is_file():
        return f"{type(error).__name__}: {error.msg}, at {error.filename}:{error.lineno}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if _is_the_users(Path(frame.filename)):
            return f"{description}, at {frame.filename}:{frame.lineno}"
    return description


def _import(flag: str, module: str) -> dict[str, Any]:
    is_file = module.endswith(".py")
    path = Path(module).expanduser().resolve()
    if is_file and not path.is_file():
        raise UserError(f"{flag} cannot import {module}: there is no such file.")
    for folder in (Path.cwd(), path.parent) if is_file else (Path.cwd(),):  # a file may import its neighbours
        if str(folder) not in sys.path:
            sys.path.append(str(folder))

    reminder = threading.Timer(SECONDS_UNTIL_NAMED, say, [f"{flag} is still importing {module}."])
    reminder.start()
    try:
        namespace = _run_file(path, file_stamp(path)) if is_file else vars(importlib.import_module(module))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # asyncio's CancelledError and sys.exit are no Exception
        raise UserError(f"{flag} cannot import {module}: {describe_error(error)}") from None
    finally:
        reminder.cancel()

    if namespace.get("__file__"):
        named_by_flags.append(Path(namespace["__file__"]).resolve())
    return namespace


@cache
def _run_file(path: Path, stamp: tuple[Any, ...]) -> dict[str, Any]:
    """Once, however many of its functions are named, since the file may load a model."""
    return runpy.run_path(str(path))


def _is_the_users(path: Path) -> bool:
    return path.is_file() and not any(path.is_relative_to(folder) for folder in NOT_THE_USERS)
