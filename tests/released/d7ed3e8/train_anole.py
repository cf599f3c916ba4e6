"""Teach Chameleon, or Anole, to generate pictures. See docs/anole.md.

A tiny VQGAN, model and task, on any machine:

    python train_anole.py --demo --save runs/demo-anole

Captions and pictures to tokens, then every weight on eight GPUs, then pictures:

    python -m recipes.anole.tokenize --load leloy/Anole-7b-v0.1-hf --data-path raw.jsonl --output tokens.jsonl

    torchrun --nproc-per-node 8 train_anole.py --load leloy/Anole-7b-v0.1-hf --data-path tokens.jsonl --save runs/anole --row-format prompt --global-batch-size 64

    python -m recipes.anole.generate --load runs/anole --prompt "A red fox." --output out/fox

Only the head's image rows, as Anole itself was made:

    python train_anole.py --load facebook/chameleon-7b --data-path tokens.jsonl --save runs/head --mode head --reinit-image-head

A job that was stopped or killed resumes when its command is run again, on any number of devices.
"""  # noqa: E501

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from common.checkpoint_folder import DATA, MODEL
from common.checkpoints import Checkpoints
from common.command_line import parse_flags
from common.describing import describe_plan, describe_training
from common.errors import UserError
from common.export import export_on_main
from common.flags import UNSET, CommonFlags, NeededNumber
from common.job import errors_end_the_job
from common.loader import to_device, training_batches, validation_batches
from common.lora import initialise_lora
from common.metrics import Metrics
from common.optimizer import build_optimizer, clip_gradients, rate_factor, set_rates
from common.profiling import profiled
from common.rehearsal import report_rehearsal
from common.room import check_disk
from common.run import Run, checked_save_folder, open_run
from common.sharding import shard
from common.speed import StepTimer
from common.stopping import StopRequests
from common.tuning import tune_blocks
from common.weights import load_weights, match_layout
from common.world import World, join_world
from recipes.anole import demo
from recipes.anole.data import TokenData, open_data
from recipes.anole.layouts import export_anole, find_source
from recipes.anole.model import Anole, Mode
from recipes.anole.rows import Batch, RowMaker
from recipes.anole.samples import check_can_draw, read_captions, write_samples
from recipes.anole.source import RowFormat


@dataclass
class Config(CommonFlags):
    # --- This recipe
    mode: Mode = "full"
    """full: the whole language model. head: only the head's rows for image tokens."""
    reinit_image_head: bool = False
    """In head mode, redraw those rows first. Plain Chameleon needs it; it erases Anole's."""
    row_format: RowFormat = "original"
    """original: caption, picture. prompt: BOS, prompt, end of turn, response, EOS."""
    no_caption_loss: bool = False
    """Leave the caption or prompt unsupervised."""
    sample_prompts: tuple[str, ...] = ()
    """Captions, or a .txt file of them, to draw into samples/step-N.png at each evaluation."""
    vqgan: str | None = None
    """Take the VQGAN from this model instead: many hub checkpoints lack its decoder."""
    lr: NeededNumber = UNSET
    """Peak learning rate. Default: 1e-5 in full mode, 1e-3 in head mode."""
    epochs: float | None = None
    """Length of the run in passes over the data. With neither flag: 10 in full mode, 3 in head mode."""
    lr_schedule: Literal["cosine", "linear", "constant"] = "linear"
    """The rate's shape after warm-up."""
    seed: int = 42
    """Seeds the sample order, new weights and dropout."""
    save_every: int = 3000
    """Steps between checkpoints. There is always one after the last step."""

    leave_results_alone = CommonFlags.leave_results_alone | {"sample_prompts", "vqgan"}
    validation_metrics = ("val_loss", "val_text_loss", "val_image_loss")

    def validate(self) -> None:
        if self.lr is None:
            self.lr = 1e-5 if self.mode == "full" else 1e-3
        if self.train_iters is None and self.epochs is None:
            self.epochs = 10 if self.mode == "full" else 3
        super().validate()
        if self.mode == "head" and self.lora_rank:
            raise UserError("--lora-rank adapts the layers, which --mode head leaves alone. Give one of the two.")
        if self.mode != "head" and self.reinit_image_head:
            raise UserError("--reinit-image-head needs --mode head.")

    def rates(self) -> dict[str, float]:
        """The peak rate of each part that learns."""
        return {"llm": self.lr, "image_head": self.lr}


def summed_loss(model: Anole, batch: Batch) -> Tensor:
    """(2,): cross-entropy summed over the batch's text targets, and over its image targets."""
    losses = -model(batch)  # (targets,)
    return torch.stack([(losses * ~batch.is_image_target).sum(), (losses * batch.is_image_target).sum()])


def count_targets(batch: Batch) -> Tensor:
    """(2,): text and image targets, on the host."""
    return torch.stack([(~batch.is_image_target).sum(), batch.is_image_target.sum()])


def mean_losses(sums: Tensor, targets: Tensor, prefix: str = "") -> dict[str, float]:
    """The loss, and its text and image parts where they have targets."""
    parts = zip(("text_loss", "image_loss"), sums.tolist(), targets.tolist(), strict=True)
    means = {prefix + name: total / count for name, total, count in parts if count}
    return {prefix + "loss": sums.sum().item() / (targets.sum().item() or math.nan), **means}


@torch.no_grad()
def validation_scores(model: Anole, data: TokenData, cfg: Config, world: World) -> dict[str, float]:
    model.eval()
    sums, targets = torch.zeros(2, device=world.device), torch.zeros(2, dtype=torch.long)
    for batch in validation_batches(data, cfg, world):
        sums += summed_loss(model, to_device(batch, world.device))
        targets += count_targets(batch)
    model.train()
    return mean_losses(world.sum(sums), world.sum(targets), "val_")


def train(
    cfg: Config, run: Run, model: Anole, train_data: TokenData, val_data: TokenData | None, captions: list[str]
) -> bool:
    """Returns whether the run has reached its end, and so has a model to export."""
    world = run.world
    optimizer = build_optimizer(model, model.part_of, cfg.rates(), cfg.weight_decay)
    with Checkpoints(run, model, optimizer) as checkpoints:  # resumes, if there is a checkpoint
        metrics = Metrics(run.folder, cfg, run.steps, world, run.record["id"])
        timer, stop_requests, stop = StepTimer(world), StopRequests(cfg, run.total_steps, world), None

        # Every rank has the same number of micro-batches, and every decision below comes from
        # global numbers, so all ranks reach each collective.
        batches = training_batches(train_data, run.order, run.steps, cfg, world)
        for step, micro_batches in profiled(timer.watch(batches), run):
            targets = world.sum(torch.stack([count_targets(batch) for batch in micro_batches]).sum(0))
            all_targets, sums = int(targets.sum()), torch.zeros(2, device=world.device)
            for batch in micro_batches:
                losses = summed_loss(model, to_device(batch, world.device))
                loss = losses.sum() / all_targets  # the whole step's count: any split gives the same gradients
                loss.backward()
                sums += losses.detach()
            grad_norms = clip_gradients(model, cfg.clip_grad)
            row = mean_losses(world.sum(sums), targets)
            used_rates = set_rates(optimizer, rate_factor(cfg, step, run.total_steps))
            if not (fault := run.bad_steps.inspect(step, row["loss"], grad_norms.total, all_targets)):
                optimizer.step()
            optimizer.zero_grad()

            row |= {"grad_norm": grad_norms.total, **used_rates, "targets": all_targets}
            row |= timer.measure(
                tokens=sum(sum(batch.lengths) for batch in micro_batches),
                flops=sum(model.count_flops(batch) for batch in micro_batches),
            )
            metrics.log(step, row | checkpoints.take_metrics() | fault)
            run.bad_steps.stop_if_too_many(step)

            scores = {}
            if val_data and run.should_validate(step):
                scores = validation_scores(model, val_data, cfg, world)
                metrics.log(step, scores)
            stop = stop_requests.reason(step)
            if stop or checkpoints.is_due(step, scores):
                checkpoints.save(step, scores)
            if captions and run.should_validate(step):  # after the save, which a failure here must not cost
                grid = run.folder / "samples" / f"step-{step}.png"
                write_samples(model, captions, model.row_format_after(cfg.row_format), cfg.seed, grid, world)
            if stop:
                break

    metrics.close()
    if stop:
        run.pause(step, stop)
    elif cfg.dry_run:
        report_rehearsal(run, checkpoints)
    return not (stop or cfg.dry_run)


def main(cfg: Config, world: World) -> None:
    if cfg.demo:
        cfg = world.on_main(lambda: demo.prepare(cfg))

    # The model, still without weights.
    source = find_source(cfg.load, cfg.vqgan, world)
    model = Anole(source, cfg.mode, cfg)
    layout = match_layout(model, source, model.stored_as)
    captions = read_captions(cfg.sample_prompts)
    check_can_draw(source, captions)
    norms = "shared by all heads" if source.shares_norms else "separate for each head"
    world.print(f"{source.layout} layout, q/k norms {norms}.")
    world.print(describe_training(model, model.part_of, cfg.rates()))

    # The data. Every record is checked here, before any weight is read.
    context = source.sizes.max_position_embeddings
    maker = RowMaker(source.vocabulary, cfg.row_format, context, cfg.mode == "head", not cfg.no_caption_loss)
    train_data, val_data = open_data(cfg, maker, world)
    if cfg.check:
        world.print(describe_plan(cfg, model, train_data, world))
        return

    run = open_run(cfg, world, train_data, {MODEL: world.on_main(source.fingerprint), DATA: train_data.fingerprint})
    if run is None:
        return
    check_disk(run, model, source)

    # Shard first, so that each rank reads only its own slices.
    tune_blocks([*model.blocks, model.target_log_probs], cfg, world.device)
    shard(model, model.blocks, cfg, world)
    load_weights(model, source, layout)
    initialise_lora(model, cfg.seed)
    if cfg.reinit_image_head:
        model.redraw_image_rows(cfg.seed)

    if train(cfg, run, model, train_data, val_data, captions):
        row_format = model.row_format_after(cfg.row_format)
        export_on_main(model, world, lambda trained: export_anole(model, trained, source, layout, row_format, cfg.save))
        world.print(f"The trained model is in {run.folder}")
        if cfg.demo:
            world.on_main(lambda: demo.report(source.path, run.folder))
        run.finish()


if __name__ == "__main__":
    with errors_end_the_job():
        flags = parse_flags(Config, __doc__, demo.DEFAULTS)
        with join_world(flags.collective_timeout) as world, checked_save_folder(flags, world) as flags:
            main(flags, world)
