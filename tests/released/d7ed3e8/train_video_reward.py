"""Train a reward model on comparisons of two clips, with a reward for each dimension. See docs/video_reward.md.

A tiny model and generated clips, on any machine:

    python train_video_reward.py --demo --save runs/demo-video_reward

Qwen2-VL-2B on eight GPUs, with LoRA and a trained tower; then its accuracy, and scores for new clips:

    torchrun --nproc-per-node 8 train_video_reward.py --load Qwen/Qwen2-VL-2B-Instruct --data-path pairs.csv --save runs/reward

    python -m recipes.video_reward.evaluate --load runs/reward --data-path test.csv

    python -m recipes.video_reward.score --load runs/reward --data-path clips.csv --output scores.jsonl

On from the released model, which needs VideoAlign's own prompt:

    python train_video_reward.py --load KwaiVGI/VideoReward --prompts prompt_template.py --data-path pairs.csv --save runs/mine

A job that was stopped or killed resumes when its command is run again, on any number of devices.
"""  # noqa: E501

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from common.checkpoint_folder import DATA, MODEL
from common.checkpoints import Checkpoints
from common.command_line import parse_flags
from common.describing import describe_plan, describe_training
from common.export import export_on_main
from common.files import digest, file_fingerprint
from common.hub import find_folder_once
from common.job import errors_end_the_job
from common.loader import to_device, training_batches, validation_batches
from common.lora import initialise_lora
from common.metrics import Metrics
from common.optimizer import build_optimizer, clip_gradients, rate_factor, set_rates
from common.profiling import profiled
from common.rehearsal import report_rehearsal
from common.room import check_disk
from common.run import Run, checked_save_folder, open_run, settle_batch_size
from common.sharding import shard
from common.speed import StepTimer
from common.stopping import StopRequests
from common.tuning import tune_blocks
from common.weights import load_weights, match_layout
from common.world import World, join_world
from recipes.video_reward import demo
from recipes.video_reward.accuracy import accuracy_scores, calibration_of
from recipes.video_reward.data import Batch, PairData, open_data
from recipes.video_reward.flags import RewardFlags
from recipes.video_reward.model import RewardModel
from recipes.video_reward.pairs import TIE, PairFile, dimensions_in
from recipes.video_reward.settings import resolve
from recipes.video_reward.source import Source, export_reward_model
from recipes.video_reward.starting_point import open_starting_point

THETA = 5.0  # Rao and Kupper's model of ties: how much likelier a clip must be to win outright
CONSTANT_MARGIN = 0.57
MIDDLE_OPINION = 3


@dataclass
class Config(RewardFlags):
    # --- This recipe
    loss_type: Literal["bt", "margin", "constant_margin", "scaled", "btt", "reg"] = "btt"
    """Only btt learns from ties. margin, scaled and reg use opinion scores."""
    lr: float = 2e-6
    """Peak learning rate of the adapters, or the decoder, and of the head."""
    vision_lr: float | None = None
    """The tower's rate. Default: --lr."""
    merger_lr: float | None = None
    """The merger's rate. Default: --lr."""
    special_token_lr: float | None = None
    """The rate of the reward tokens' embeddings. Default: --lr."""
    lr_schedule: Literal["cosine", "linear", "constant"] = "constant"
    """The rate's shape after warm-up."""
    warmup_ratio: float = 0.05
    """Share of the steps over which the rate rises from zero."""
    epochs: float | None = None
    """Length of the run in passes over the data. With neither flag: 3."""
    seed: int = 42
    """Seeds the validation split, the sample order, new weights and dropout."""

    validation_metrics = ("val_loss", "val_accuracy", "val_accuracy_with_ties")

    def validate(self) -> None:
        super().validate()
        self.require_range(0, math.inf, "vision_lr", "merger_lr", "special_token_lr")

    def rates(self) -> dict[str, float]:
        own = {"vision": self.vision_lr, "merger": self.merger_lr, "special_tokens": self.special_token_lr}
        return {"llm": self.lr, "head": self.lr} | {part: self.lr if lr is None else lr for part, lr in own.items()}


def summed_loss(rewards: Tensor, batch: Batch, loss_type: str) -> Tensor:
    """Summed over pairs and dimensions, from rewards (pairs, 2, dimensions). A cell without a label adds 0."""
    has_opinion = batch.opinions > 0  # (pairs, 2, dimensions)
    if loss_type == "reg":
        return ((rewards - (batch.opinions - MIDDLE_OPINION)).square() * has_opinion).sum() / 2

    gap, is_win = rewards[:, 0] - rewards[:, 1], batch.labels.abs() == 1  # (pairs, dimensions)
    lead = batch.labels * gap  # the winner's
    margin = batch.labels * (batch.opinions[:, 0] - batch.opinions[:, 1]) * has_opinion.all(1)
    if loss_type == "scaled":
        return (margin * F.softplus(-lead) * is_win).sum()
    constants = {"bt": 0.0, "constant_margin": CONSTANT_MARGIN, "btt": math.log(THETA)}
    wanted = margin if loss_type == "margin" else constants[loss_type]
    losses = F.softplus(wanted - lead) * is_win
    if loss_type == "btt":
        tie = F.softplus(wanted - gap) + F.softplus(wanted + gap) - math.log(THETA**2 - 1)
        losses = losses + tie * (batch.labels == TIE)
    return losses.sum()


@torch.no_grad()
def validation_scores(model: RewardModel, data: PairData, cfg: Config, world: World) -> dict[str, float]:
    model.eval()
    mine, total = [], torch.zeros((), device=world.device)
    for batch in (to_device(batch, world.device) for batch in validation_batches(data, cfg, world)):
        rewards = model(batch.clips).unflatten(0, (-1, 2))
        total += summed_loss(rewards, batch, cfg.loss_type)
        mine.append((rewards.cpu(), batch.labels.cpu()))
    model.train()
    everyones = [one for share in world.gather(mine) for one in share]
    rewards, labels = (torch.cat(some) for some in zip(*everyones, strict=True))
    scores = accuracy_scores(rewards.numpy(), labels.numpy(), data.maker.settings.eval_dim)
    return {"val_loss": world.sum(total).item() / (labels.numel() or math.nan), **scores}


def train(cfg: Config, run: Run, model: RewardModel, train_data: PairData, val_data: PairData | None) -> bool:
    """Returns whether the run has reached its end, and so has a model to export."""
    world = run.world
    optimizer = build_optimizer(model, model.part_of, cfg.rates(), cfg.weight_decay, decays_matrices_only=True)
    with Checkpoints(run, model, optimizer) as checkpoints:  # resumes, if there is a checkpoint
        metrics = Metrics(run.folder, cfg, run.steps, world, run.record["id"])
        timer, stop_requests, stop = StepTimer(world), StopRequests(cfg, run.total_steps, world), None

        # Every rank has the same number of micro-batches, and every decision below comes from
        # global numbers, so all ranks reach each collective.
        batches = training_batches(train_data, run.order, run.steps, cfg, world)
        for step, micro_batches in profiled(timer.watch(batches), run):
            cells = world.sum(sum(batch.labels.numel() for batch in micro_batches))  # pairs x dimensions
            total = torch.zeros((), device=world.device)
            for batch in (to_device(batch, world.device) for batch in micro_batches):
                rewards = model(batch.clips).unflatten(0, (-1, 2))  # (pairs, 2, dimensions)
                loss = summed_loss(rewards, batch, cfg.loss_type) / max(cells, 1)  # any split gives the same gradients
                loss.backward()
                total += loss.detach()
            grad_norms = clip_gradients(model, cfg.clip_grad)
            row = {"loss": world.sum(total).item(), "grad_norm": grad_norms.total}
            used_rates = set_rates(optimizer, rate_factor(cfg, step, run.total_steps))
            if not (fault := run.bad_steps.inspect(step, row["loss"], grad_norms.total, cells)):
                optimizer.step()
            optimizer.zero_grad()

            row |= {**used_rates, **grad_norms.by_group(model.part_of), "bad_samples": len(train_data.bad.problems)}
            row |= timer.measure(
                tokens=sum(sum(batch.clips.lengths) for batch in micro_batches),
                flops=sum(model.count_flops(batch.clips) for batch in micro_batches),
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
    settle_batch_size(cfg, cfg.per_device_train_batch_size * cfg.gradient_accumulation_steps, world)

    # The model, still without weights. What the flags leave unset comes from it, or from the data.
    file = PairFile(cfg.data_path)
    start = open_starting_point(
        cfg.load, cfg.base_model, cfg.checkpoint_step, lambda name, flag: find_folder_once(name, world, flag)
    )
    source = Source(start, resolve(vars(cfg), start.settings, () if cfg.eval_dim else dimensions_in(file.table)))
    cfg = cfg.settled(source.settings, start.lora)
    model = RewardModel(source)
    model.choose_what_trains(vars(cfg))
    layout = match_layout(model, source.weights, source.stored_as)
    world.print(describe_training(model, model.part_of, cfg.rates()))

    # The data. Every row and every clip's packets are checked here, before any weight is read.
    train_data, val_data = open_data(file, source, cfg, world)
    cfg.set_intervals(len(train_data.pairs))
    if cfg.check:
        world.print(describe_plan(cfg, model, train_data, world))
        return

    fingerprints = {MODEL: world.on_main(source.fingerprint), DATA: file_fingerprint(cfg.data_path)}
    run = open_run(cfg, world, train_data, fingerprints | {"prompt": digest(source.settings.template)})
    if run is None:
        return
    check_disk(run, model, source.weights)

    # Shard first, so that each rank reads only its own slices.
    tune_blocks(model.blocks, cfg, world.device)
    shard(model, model.blocks, cfg, world)
    load_weights(model, source.weights, layout)
    initialise_lora(model, cfg.seed)
    model.load_adapters()

    if train(cfg, run, model, train_data, val_data):
        scores = world.on_main(lambda: run.last_checkpoint().state["scores"])  # this job may have had no step to do
        calibration = calibration_of(scores, source.settings.eval_dim)
        export_on_main(
            model,
            world,
            lambda trained: export_reward_model(model, trained, source, layout, vars(cfg), calibration, cfg.save),
        )
        world.print(f"The trained model is in {run.folder}")
        if cfg.demo and val_data:
            world.on_main(lambda: demo.report(source, val_data, run.folder))
        run.finish()


if __name__ == "__main__":
    with errors_end_the_job():
        flags = parse_flags(Config, __doc__, demo.DEFAULTS)
        with join_world(flags.collective_timeout) as world, checked_save_folder(flags, world) as flags:
            main(flags, world)
