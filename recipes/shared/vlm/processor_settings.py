"""Applying the flags that change a chat format, and writing those for pixels and frames into the export's processor."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common.data.text_files import read_json_object
from common.errors import UserError
from common.files import write_json
from common.pretrained.model_folder import processor_files
from recipes.shared.vlm.chat import ChatFormat
from recipes.shared.vlm.clips import Sampling
from recipes.shared.vlm.template_rules import TemplateRules


def apply_pixel_flags(chat: ChatFormat, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the processor's settings that now differ from its files. A copied script may lack these flags."""
    if flags.get("original_media"):
        chat.use_original_media()
    if flags.get("former_token_rules"):
        chat.rules = TemplateRules(chat.render, chat.tokenizer, chat.rules.named_tokens, guesses_by_name=True)
    least, most = flags.get("min_pixels"), flags.get("max_pixels")
    fps, max_frames = flags.get("fps") or chat.sampling.fps, flags.get("max_frames") or chat.sampling.max_frames
    chat.sampling = Sampling(fps, max_frames, least, most)
    if (chat.sampling.fps or chat.sampling.max_frames) and chat.video_token_id is None:
        raise UserError("--fps and --max-frames cannot be applied, as this recipe cannot show video to this model.")
    if least is None and most is None:
        return chat.sampling_as_settings()
    chat.bound_pixels(least, most)
    return chat.bounds_as_settings() | chat.sampling_as_settings()


@contextmanager
def with_settings(processor: Path, changed: Mapping[str, Any]) -> Iterator[Path]:
    """A processor's folder, or a temporary copy of it with these settings.

    They are the image processor's, except that `video_processor` holds all of the video processor's.
    """
    if not changed:
        yield processor
        return
    changed = dict(changed)
    for_videos = changed.pop("video_processor", None)
    with tempfile.TemporaryDirectory() as scratch:
        for path in processor_files(processor):
            copy = Path(shutil.copyfile(path, Path(scratch, path.name)))
            if path.name == "preprocessor_config.json":
                write_json(copy, read_json_object(path) | dict(changed))
            # transformers 5 keeps them here instead.
            if path.name == "processor_config.json" and "image_processor" in (settings := read_json_object(path)):
                settings["image_processor"].update(changed)
                write_json(copy, settings)
        if for_videos:
            _write_video_settings(Path(scratch), for_videos)
        yield Path(scratch)


def _write_video_settings(folder: Path, for_videos: dict[str, Any]) -> None:
    combined = folder / "processor_config.json"
    if combined.exists() and "video_processor" in (settings := read_json_object(combined)):
        write_json(combined, settings | {"video_processor": for_videos})
    else:
        write_json(folder / "video_preprocessor_config.json", for_videos)
