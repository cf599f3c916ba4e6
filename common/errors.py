"""Mistakes of the user's, which end a program with a message instead of a traceback."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

MOST_PROBLEMS_SHOWN = 20


class UserError(ValueError):
    """The message names the file, line or flag at fault, and the remedy."""


class MediaError(UserError):
    """A media file is missing or cannot be decoded. Training skips such samples, up to a budget."""


def list_problems(heading: str, problems: Sequence[str]) -> str:
    lines = [heading, *(f"  {problem}" for problem in problems[:MOST_PROBLEMS_SHOWN])]
    if len(problems) > MOST_PROBLEMS_SHOWN:
        lines.append(f"  and {len(problems) - MOST_PROBLEMS_SHOWN} more")
    return "\n".join(lines)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """For tools that run in one process. Training scripts get the same from `errors_end_the_job`."""
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
