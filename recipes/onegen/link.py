"""Find the names in one text, and link each to its entity.

python -m recipes.onegen.link --load runs/mine --index db.safetensors --text "Ada Quill left Marlow."
python -m recipes.onegen.link --config eval.json --text "Ada Quill left Marlow."
"""

from dataclasses import dataclass
from pathlib import Path

from common.command_line import parse_flags
from common.distributed.job import errors_end_the_job
from common.distributed.world import World, join_world
from common.errors import UserError
from recipes.onegen.eval_config import EvalConfig, Prompting
from recipes.onegen.linking import Linker, open_entities
from recipes.onegen.rows import split_template
from recipes.onegen.search import Index
from recipes.onegen.tool_flags import ModelFlags

CONTINUE = "[_CONTINUE_]"


@dataclass
class Config(ModelFlags):
    text: str
    """The sentence or paragraph."""
    index: Path | None = None
    """From python -m recipes.onegen.index."""
    config: Path | None = None
    """An evaluation config of the original's, which names the model, the prompt and the entities."""
    input_template: str = "{input}"
    """Without --config: the user's message around the text, as the training records have it."""
    max_new_tokens: int = 512
    """Without --config: the output is cut here."""


def open_linker(cfg: Config, world: World) -> Linker:
    if cfg.config:
        config = EvalConfig(cfg.config, cfg.load, world)
        index = Index(cfg.index, config.trained) if cfg.index else open_entities(config, world)
        return Linker(config.trained, index, config.prompting, config.rules)
    if not (cfg.load and cfg.index) or cfg.max_new_tokens < 1:
        raise UserError("give --load and --index, or --config. --max-new-tokens must be at least 1.")
    trained = cfg.open_model(world)
    vocabulary = trained.vocabulary
    maker, _ = trained.row_makers(cfg.workflow)
    template = maker.prompt_around(split_template(cfg.input_template, "--input-template"))
    rules = {}
    if vocabulary.has(CONTINUE):
        rules = {marker: vocabulary.id_of(CONTINUE) for marker in maker.form.markers}
    prompting = Prompting(template, maker.stop_ids, set(maker.marker_ids), cfg.max_new_tokens)
    return Linker(trained, Index(cfg.index, trained), prompting, rules)


def main(cfg: Config, world: World) -> None:
    (linked,) = open_linker(cfg, world).link([cfg.text], seeds=[0])
    note = "" if linked.hits else "No name was found."
    world.print(f"{linked.output.strip()}\n{note}")
    for mention, hit in zip(linked.mentions, linked.hits, strict=True):
        world.print(f"{mention.strip()} -> {hit.uid} (cosine {hit.cosine:.3f}): {hit.text[:200]}")


if __name__ == "__main__":
    with errors_end_the_job():
        flags = parse_flags(Config, __doc__)
        with join_world() as world:
            main(flags, world)
