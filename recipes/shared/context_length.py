"""Keeping samples within the positions that a model was trained for. Past them it runs, but its results are noise."""

import sys
from typing import Any

from common.checkpointing.run import flags_at_first_start
from common.checkpointing.run_folder import flag_defaults
from common.command_line import given_flags
from common.distributed.world import World
from common.errors import UserError
from common.flags import flag_name

HOW_TO_EXTEND = "To go further on purpose, raise max_position_embeddings in its config.json."


def context_length(sizes: Any) -> int:
    """From a decoder's config. Two kinds of rotary scaling lengthen the context without its stating so."""
    stated = getattr(sizes, "max_position_embeddings", None) or sys.maxsize
    rope = getattr(sizes, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("linear", "yarn"):
        return stated
    unscaled = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(unscaled * (rope.get("factor") or 1)))


def fit_length_flag(cfg: Any, name: str, context: int, world: World, answer_tokens: int = 0, extra: int = 0) -> None:
    """A length's default grows by `extra`, and shrinks to what the model takes. A larger value is refused.

    Every rank must call this.
    """
    length, room = getattr(cfg, name), context - answer_tokens
    is_default = length == flag_defaults(cfg)[name] and name not in given_flags(type(cfg), sys.argv[1:])
    fitted = min(length + extra * is_default, room)
    if fitted == length:
        return
    if (world.on_main(lambda: flags_at_first_start(cfg)) or {}).get(name) == length:  # a run goes on as it began
        return
    if room < 2 or not is_default:
        raise too_long(f"{flag_name(name)} is", length, context, answer_tokens)
    setattr(cfg, name, fitted)
    world.print(f"{flag_name(name)} is {fitted:,} for this model, which has {context:,} positions.")


def too_long(what: str, tokens: int, context: int, answer_tokens: int = 0) -> UserError:
    with_answer = f", and its answer up to {answer_tokens:,} more" if answer_tokens else ""
    return UserError(f"{what} {tokens:,} tokens{with_answer}, but the model has {context:,} positions. {HOW_TO_EXTEND}")
