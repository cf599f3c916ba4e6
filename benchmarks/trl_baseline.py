"""TRL's SFTTrainer on the records and flags of train_ming_fsdp.py, set up for speed.

Gradient checkpointing is off. Trained weights are float32 under autocast, with fused AdamW, and the frozen
tower and connector are stored in the compute type. A GPU adds Liger's layers. TRL cannot pack samples that
have pictures, so it pads them. Like our script, it reads and processes its pictures at every step.
"""

import importlib.util
import sys
from typing import Any

import torch
from datasets import Dataset, Image, List
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import SFTConfig, SFTTrainer

from common.command_line import parse_flags
from common.data.records import read_records
from common.distributed.world import World, join_world
from common.flags import compute_dtype
from common.pretrained.hub import find_folder
from common.reporting.metrics import Metrics
from common.reporting.speed import StepTimer
from train_ming_fsdp import Config


def read_dataset(cfg: Config, processor: Any) -> Dataset:
    """Prompts and completions as text. From messages, TRL would also learn the newline after the end of the turn."""
    rows = []
    for _, record in read_records(cfg.data_path):
        question, answer = (message["content"] for message in record["messages"])
        parts = [{"type": "image"}, {"type": "text", "text": question.removeprefix("<image>")}]
        user = {"role": "user", "content": parts}
        assistant = {"role": "assistant", "content": [{"type": "text", "text": answer}]}
        prompt = processor.apply_chat_template([user], add_generation_prompt=True)
        completion = processor.apply_chat_template([user, assistant]).removeprefix(prompt).rstrip()
        paths = [str(cfg.data_path.parent / name) for name in record["images"]]
        rows.append({"prompt": prompt, "completion": completion, "images": paths})
    return Dataset.from_list(rows).cast_column("images", List(Image()))


class TimedTrainer(SFTTrainer):
    """Counts each step's tokens and targets, which must equal ours."""

    tokens = targets = 0

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self.tokens += inputs["attention_mask"].sum()
        self.targets += (inputs["labels"] != -100).sum()
        return super().training_step(model, inputs, *args, **kwargs)


class WriteMetrics(TrainerCallback):
    """A step runs from one of the trainer's log lines to the next, so it includes loading its data."""

    def __init__(self, trainer: TimedTrainer, cfg: Config, world: World) -> None:
        steps = range(1, trainer.args.max_steps + 1)
        self.trainer, self.metrics, self.timer = trainer, Metrics(cfg.save, cfg, steps, world), StepTimer(world)
        self.clock = self.timer.watch(steps)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        next(self.clock)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" in logs:
            row = {"loss": logs["loss"], "grad_norm": logs["grad_norm"], "targets": int(self.trainer.targets)}
            self.metrics.log(state.global_step, row | self.timer.measure(int(self.trainer.tokens), flops=0))
            self.trainer.tokens = self.trainer.targets = 0
            next(self.clock, None)


def main(cfg: Config, world: World) -> None:
    folder, dtype = find_folder(cfg.load), compute_dtype(cfg.precision, world.device)
    processor = AutoProcessor.from_pretrained(cfg.processor_path or folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa")
    for name, parameter in model.named_parameters():
        if name.startswith(("model.vision_model.", "model.connector.", "model.visual.")):
            parameter.requires_grad_(False)
            # SmolVLM takes this first weight's type for its word embeddings' too, which are float32.
            if "patch_embedding" not in name:
                parameter.data = parameter.data.to(dtype)

    is_on_gpu = world.device.type == "cuda"
    samples_per_pass = cfg.micro_batch_size or cfg.global_batch_size
    settings = SFTConfig(
        output_dir=str(cfg.save),
        max_steps=cfg.stop_after,
        per_device_train_batch_size=samples_per_pass,
        gradient_accumulation_steps=cfg.global_batch_size // samples_per_pass,
        train_sampling_strategy="sequential",
        max_length=None,
        completion_only_loss=True,
        learning_rate=cfg.lr,
        lr_scheduler_type="constant",
        weight_decay=cfg.weight_decay,
        max_grad_norm=cfg.clip_grad,
        optim="adamw_torch_fused",
        bf16=dtype == torch.bfloat16,
        gradient_checkpointing=False,
        use_liger_kernel=is_on_gpu and importlib.util.find_spec("liger_kernel") is not None,
        use_cpu=not is_on_gpu,
        dataloader_num_workers=cfg.num_workers,
        dataloader_pin_memory=is_on_gpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    cfg.save.mkdir(exist_ok=True)
    trainer = TimedTrainer(model, settings, train_dataset=read_dataset(cfg, processor), processing_class=processor)
    trainer.add_callback(WriteMetrics(trainer, cfg, world))
    trainer.train()


if __name__ == "__main__":
    with join_world() as world:
        main(parse_flags(Config, args=sys.argv[2:]), world)
