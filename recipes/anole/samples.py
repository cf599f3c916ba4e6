"""Pictures for a list of captions, and a labelled grid of them."""

import math
import textwrap
from pathlib import Path

from PIL import Image, ImageDraw

from common.data.text_files import read_text
from common.distributed.sharding import gathered
from common.distributed.world import World
from common.errors import UserError
from common.flags import Precision, compute_dtype
from common.reporting.activation_memory import GPU
from recipes.anole.generation import Generator, Sampling, frame_prompt
from recipes.anole.model import Anole
from recipes.anole.source import RowFormat, Source
from recipes.anole.vqgan import Vqgan, load_vqgan, match_vqgan
from recipes.shared.split_attention import PIECE

CAPTIONS_AT_ONCE = 8
LABEL_HEIGHT = 28


def read_captions(given: tuple[str, ...]) -> list[str]:
    """The captions themselves, or the name of one .txt file that has a caption on each line."""
    if len(given) != 1 or not given[0].lower().endswith(".txt"):
        return list(given)
    captions = [line.strip() for line in read_text(Path(given[0]).expanduser()).splitlines() if line.strip()]
    if not captions:
        raise UserError(f"{given[0]} holds no captions.")
    return captions


def check_can_draw(source: Source, captions: list[str]) -> None:
    """Find at start-up what would otherwise fail at the first evaluation."""
    if captions:
        match_vqgan(source, with_decoder=True)
    v = source.vocabulary
    for caption in captions:
        if len(v.encode(caption)) + v.codes_per_image + 3 > source.sizes.max_position_embeddings:
            raise UserError(f"--sample-prompts: {caption[:40]!r}... leaves no room for a picture in the context.")


def drawing_bytes(source: Source, captions: list[str], precision: Precision) -> int:
    """For --check: the keys and values of the pictures that are drawn at once, each in two branches of guidance."""
    sizes, v = source.sizes, source.vocabulary
    longest = max((len(v.encode(caption)) for caption in captions), default=0)
    slots = 2 * min(len(captions), CAPTIONS_AT_ONCE) * (longest + v.codes_per_image + PIECE)
    per_slot = 2 * sizes.num_key_value_heads * source.head_size * sizes.num_hidden_layers
    return slots * per_slot * compute_dtype(precision, GPU).itemsize


def draw(model: Anole, vqgan: Vqgan, captions: list[str], row_format: RowFormat | None, seed: int) -> list[Image.Image]:
    v, generator, pictures = model.vocabulary, Generator(model, Sampling()), []
    for start in range(0, len(captions), CAPTIONS_AT_ONCE):
        some = captions[start : start + CAPTIONS_AT_ONCE]
        prompts = [frame_prompt(v.encode(caption), v, row_format, for_image=True) for caption in some]
        for ids in generator.images(prompts, range(seed + start, seed + start + len(some))):
            pictures.append(vqgan.draw([v.code_of_id[id_] for id_ in ids]))
    return pictures


def write_grid(pictures: list[Image.Image], captions: list[str], path: Path) -> None:
    side = pictures[0].width * math.ceil(128 / pictures[0].width)
    columns = math.ceil(math.sqrt(len(pictures)))
    width, height = side + 4, side + LABEL_HEIGHT
    grid = Image.new("RGB", (columns * width, math.ceil(len(pictures) / columns) * height), "white")
    for index, (picture, caption) in enumerate(zip(pictures, captions, strict=True)):
        x, y = index % columns * width + 2, index // columns * height
        grid.paste(picture.resize((side, side), Image.Resampling.NEAREST), (x, y))
        ImageDraw.Draw(grid).text((x, y + side), textwrap.fill(caption, side // 6, max_lines=2), "black", spacing=1)
    path.parent.mkdir(exist_ok=True)
    grid.save(path)


def write_samples(
    model: Anole, captions: list[str], row_format: RowFormat | None, seed: int, path: Path, world: World
) -> None:
    """From a model in training. A collective: all ranks gather the weights once, and rank 0 draws."""

    def on_main() -> None:
        vqgan = load_vqgan(model.source, world.device, with_decoder=True)
        write_grid(draw(model, vqgan, captions, row_format, seed), captions, path)

    with gathered(model.eval()):
        world.on_main(on_main)
    model.train()
