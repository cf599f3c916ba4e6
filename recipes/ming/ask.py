"""Ask a trained model, or any model that train_ming_fsdp.py takes, about pictures.

python -m recipes.ming.ask --load runs/mine --image cat.png --question "What is this?"
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
import tyro
from torch import Tensor

from common.command_line import parse_flags
from common.data.loader import to_device
from common.distributed.world import pick_device
from common.errors import UserError, exit_on_user_error
from common.flags import Precision, compute_dtype
from common.pretrained.hub import find_folder
from common.pretrained.model_folder import ModelFolder
from common.pretrained.weights import load_unsharded
from recipes.ming.batch import pack
from recipes.ming.chat import Sample
from recipes.ming.conversation import IMAGE_MARK, Conversation, parse_conversation
from recipes.ming.families import build_model
from recipes.shared.decoding import KeyValueCache, decode


@dataclass
class Config:
    load: str
    """A run folder, a model folder or a hub id."""
    question: str
    """Write <image> where each picture belongs. Without any, the pictures come first."""
    image: Annotated[tuple[tuple[str, ...], ...], tyro.conf.UseAppendAction] = ()
    """Pictures. None is fine too."""
    system: str | None = None
    """A system message."""
    max_new_tokens: int = 256
    """The answer is cut here."""
    processor_path: str | None = None
    """Where the tokenizer and the picture settings are. Default: --load."""
    precision: Precision = "auto"
    """auto: bf16 on an accelerator, fp32 on CPU."""


class Answerer:
    """A whole model on one device, answering greedily."""

    def __init__(self, folder: Path, processor: Path | None = None, precision: Precision = "auto") -> None:
        source = ModelFolder(folder)
        self.device = pick_device()
        self.model, self.chat = build_model(source, processor or folder)
        self.model.requires_grad_(False).eval()
        load_unsharded(self.model, source, self.model.stored_as, self.device, compute_dtype(precision, self.device))

    @torch.no_grad()
    def answer(self, conversation: Conversation, max_new_tokens: int = 256) -> str:
        """The model's own answer to the conversation's last question."""
        prompt = pack([self.chat.encode_prompt(conversation)], self.chat, run_tower=False)
        # A picture takes fewer positions than tokens, so a new token's position lags behind its index.
        lag = len(prompt.input_ids) - int(prompt.position_ids.max()) - 1
        # Each decoding step reuses this batch, with its own id and position.
        dummy = Sample(ids=[0], is_target=[False], images=[])
        one_token = to_device(pack([dummy], self.chat, run_tower=False), self.device)
        cache = KeyValueCache(prompt.lengths, max_new_tokens, self.device)
        # The image placeholder must never be generated, since no picture could fill it.
        barred = torch.tensor([self.chat.image_token_id], device=self.device)

        def next_logits(ids: Tensor) -> Tensor:
            positions = one_token.position_ids + cache.lengths - lag
            return self.model.logits(one_token._replace(input_ids=ids, position_ids=positions), cache=cache)

        def pick(logits: Tensor, step: Tensor) -> Tensor:
            return logits.index_fill(1, barred, -torch.inf).argmax(1)

        logits = self.model.logits(to_device(prompt, self.device), last_only=True, cache=cache)
        (ids,) = decode(logits, next_logits, pick, cache, stop_ids=[self.chat.end_of_turn_id])
        return self.chat.tokenizer.decode([id_ for id_ in ids if id_ != self.chat.end_of_turn_id]).strip()


def main(cfg: Config) -> None:
    if cfg.max_new_tokens < 1:
        raise UserError("--max-new-tokens must be at least 1.")
    images = [name for names in cfg.image for name in names]
    question = cfg.question if IMAGE_MARK in cfg.question else IMAGE_MARK * len(images) + cfg.question
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": ""}]
    try:
        conversation = parse_conversation({"messages": messages, "images": images, "system": cfg.system}, [Path()])
    except UserError as error:
        raise UserError(f"--question and --image: {error}") from None
    processor = find_folder(cfg.processor_path, "--processor-path") if cfg.processor_path else None
    answerer = Answerer(find_folder(cfg.load), processor, cfg.precision)
    print(answerer.answer(conversation, cfg.max_new_tokens))


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse_flags(Config, __doc__))
