"""Fine-tune a vision-language model on conversations about pictures.

Takes Ming-Lite-Omni v1.5, SmolVLM2, Qwen2.5-VL, Qwen3-VL and Qwen3-VL-MoE. See docs/ming.md.

A tiny model and task, on any machine:

    python train_ming_fsdp.py --demo --save runs/demo-ming

Check the data, then train the language model on eight GPUs:

    python train_ming_fsdp.py --load inclusionAI/Ming-Lite-Omni-1.5 --data-path train.json --check

    torchrun --nproc-per-node 8 train_ming_fsdp.py --load inclusionAI/Ming-Lite-Omni-1.5 --data-path train.json --save runs/ming --global-batch-size 64

LoRA and the projector, on one:

    python train_ming_fsdp.py --load Qwen/Qwen2.5-VL-3B-Instruct --data-path train.json --save runs/lora --lora-rank 16 --lr 1e-4 --train llm projector=1e-5
"""  # noqa: E501

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from common.errors import UserError
from common.export import export_model
from common.flags import CommonFlags, compute_dtype, parse_flags
from common.loader import to_device, training_batches, validation_batches
from common.lora import initialise_lora
from common.metrics import Metrics, check_trackers
from common.model_folder import ModelFolder, find_folder
from common.optimizer import build_optimizer, clip_gradients, rate_factor, set_rates
from common.order import SampleOrder, count_steps
from common.run_folder import check_save_folder, file_fingerprint, mark_finished, open_run
from common.sharding import describe_memory, shard, tune_blocks
from common.speed import StepTimer
from common.weights import load_weights, match_layout
from common.world import World, join_world
from recipes.ming import demo
from recipes.ming.batch import Batch
from recipes.ming.data import ChatData
from recipes.ming.experts import expert_load
from recipes.ming.families import build_model
from recipes.ming.flops import FlopCounter
from recipes.ming.model import VisionLanguageModel

PARTS = ("llm", "projector", "vision")


@dataclass
class Config(CommonFlags):
    train: tuple[str, ...] = ("llm",)
    """The parts that learn: llm, projector, vision. Each may have its own rate: vision=2e-6."""
    seq_length: int = 2048
    """Most tokens in a sample. A longer one loses its oldest turns, then the end of its answer."""
    last_turn_only: bool = False
    """Learn from each conversation's final answer only."""
    processor_path: str | None = None
    """Where the tokenizer, chat template and picture settings are. Default: --load."""
    trust_remote_code: bool = False
    """Accepted for the original's launch scripts. No remote code is ever run."""
    lr: float = 5e-6
    """Peak learning rate."""
    warmup_ratio: float = 0.1
    """Share of the steps over which the rate rises from zero."""
    weight_decay: float = 0.01
    """AdamW's weight decay, on every trained tensor."""

    leave_results_alone = CommonFlags.leave_results_alone | {"trust_remote_code"}

    def validate(self) -> None:
        super().validate()
        self.require_range(2, math.inf, "seq_length")
        if "llm" not in self.rates() and self.lora_rank:
            raise UserError("--lora-rank adapts the language model, so --train must include llm.")

    def rates(self) -> dict[str, float]:
        """The peak rate of each part that learns."""
        rates = {}
        for entry in " ".join(self.train).replace(",", " ").split() or [""]:
            part, has_rate, rate = entry.partition("=")
            try:
                rates[part] = float(rate) if has_rate else self.lr
            except ValueError:
                rates[part] = math.nan
            if part not in PARTS or not 0 <= rates[part] < math.inf:
                raise UserError(f"--train takes {', '.join(PARTS)}, each with an optional =RATE; not {entry!r}.")
        return {part: rates[part] for part in PARTS if part in rates}


def summed_loss(model: VisionLanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
    """Cross-entropy summed over the batch's targets, and how often each expert was chosen."""
    log_probs, expert_counts = model(batch)  # (targets,), (layers, routers, experts)
    return -log_probs.sum(), expert_counts


@torch.no_grad()
def validation_loss(model: VisionLanguageModel, data: ChatData, cfg: Config, world: World) -> float:
    model.eval()
    loss, targets = torch.zeros((), device=world.device), 0
    for batch in validation_batches(data, cfg, world):
        loss += summed_loss(model, to_device(batch, world.device))[0]
        targets += len(batch.target_ids)
    model.train()
    return world.sum(loss).item() / world.sum(targets)


def main(cfg: Config, world: World) -> None:
    check_trackers(cfg)
    if cfg.save is not None:
        world.on_main(lambda: check_save_folder(cfg.save, cfg.load))
    if cfg.demo:
        cfg = world.on_main(lambda: demo.prepare(cfg))

    # The model, still without weights. Rank 0 alone downloads.
    source = ModelFolder(world.on_main(lambda: find_folder(cfg.load)))
    processor = world.on_main(lambda: find_folder(cfg.processor_path or str(source.path), "--processor-path"))
    model, chat = build_model(source, processor)
    rates = cfg.rates()
    model.choose_what_trains(rates, cfg)
    layout = match_layout(model, source, model.stored_as)
    world.print(model.describe_training(rates))

    # The data. Every record is checked here, before any weight is read.
    def read(path: Path) -> ChatData:
        data = ChatData(
            path,
            chat,
            world,
            data_dir=cfg.data_dir,
            max_length=cfg.seq_length,
            last_turn_only=cfg.last_turn_only,
            always_run_tower="llm" not in rates,  # or a pass without pictures would have no backward pass
            decode_images=cfg.check,
        )
        world.print(data.describe())
        return data

    train_data, val_data = read(cfg.data_path), read(cfg.val_path) if cfg.val_path else None
    order = SampleOrder(len(train_data.lengths), cfg.global_batch_size, cfg.seed, shuffle=not cfg.no_shuffle)
    total_steps = count_steps(cfg, order)
    if cfg.check:
        world.print(train_data.show_sample())
        world.print(f"{total_steps:,} steps, {order.steps_per_epoch:,} to an epoch.")
        world.print(describe_memory(model, compute_dtype(cfg.precision, world.device), world.size))
        return

    def fingerprints() -> dict[str, str]:
        return {"training data": file_fingerprint(cfg.data_path), "base model": source.fingerprint()}

    if not world.on_main(lambda: open_run(cfg.save, cfg, fingerprints())):
        world.print(f"The run in {cfg.save} has already finished. Nothing was changed.")
        return

    # Shard first, so that each rank reads only its own slices.
    tune_blocks([*model.blocks, model.target_log_probs], cfg, world.device)
    shard(model, model.blocks, cfg, world)
    load_weights(model, source, layout)
    initialise_lora(model, cfg.seed)
    optimizer = build_optimizer(model, model.part_of, rates, cfg.weight_decay)
    metrics, timer, flops = Metrics(cfg.save, cfg, total_steps, world), StepTimer(world), FlopCounter(model)

    batches = training_batches(train_data, order, range(1, total_steps + 1), cfg, world)
    for step, micro_batches in timer.watch(batches):
        # Every rank has the same number of micro-batches, so all reach each collective below.
        targets = world.sum(sum(len(batch.target_ids) for batch in micro_batches))
        losses, expert_counts = [], []
        for batch in micro_batches:
            loss, counts = summed_loss(model, to_device(batch, world.device))
            loss = loss / targets  # the whole step's count: any split then gives the same gradients
            loss.backward()
            losses.append(loss.detach())
            expert_counts.append(counts)
        grad_norms = clip_gradients(model, cfg.clip_grad)
        used_rates = set_rates(optimizer, rate_factor(cfg, step, total_steps))
        if math.isfinite(grad_norms.total):  # the norm is global, so all ranks decide alike
            optimizer.step()
        optimizer.zero_grad()

        row = {
            "loss": world.sum(torch.stack(losses).sum()).item(),
            "grad_norm": grad_norms.total,
            **used_rates,
        }
        row |= timer.measure(
            tokens=sum(sum(batch.lengths) for batch in micro_batches),
            flops=sum(flops.count(batch) for batch in micro_batches),
        )
        row |= {"targets": int(targets), **grad_norms.by_group(model.gradient_group)}
        metrics.log(step, row | expert_load(world.sum(torch.stack(expert_counts).sum(0)), model.routers))
        if val_data and (step == total_steps or (cfg.eval_every and step % cfg.eval_every == 0)):
            metrics.log(step, {"val_loss": validation_loss(model, val_data, cfg, world)})

    export_model(model, source, layout, processor, cfg.save, world)
    metrics.close()
    world.print(f"The trained model is in {cfg.save}")
    if cfg.demo:
        world.on_main(lambda: demo.report(source.path, cfg.save))
    world.on_main(lambda: mark_finished(cfg.save))


if __name__ == "__main__":
    with join_world() as world:
        main(parse_flags(Config, __doc__, demo.DEFAULTS), world)
