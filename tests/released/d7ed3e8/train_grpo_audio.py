"""GRPO on Qwen2-Audio, its supervised stage, and noise-robust forms of both. See docs/grpo_audio.md.

A tiny model and generated sounds, on any machine:

    python train_grpo_audio.py --demo --save runs/demo-grpo_audio

GRPO on eight GPUs, then MMAU:

    torchrun --nproc-per-node 8 train_grpo_audio.py --load Qwen/Qwen2-Audio-7B-Instruct --data-path avqa.jsonl --dataset-num 0 --reward-format plain --global-batch-size 32 --save runs/grpo

    python -m recipes.grpo_audio.evaluate --load runs/grpo --data-path mmau-test-mini.json --output answers.jsonl

The supervised stage, made robust to noise in the hidden states:

    torchrun --nproc-per-node 8 train_grpo_audio.py --stage sft --load Qwen/Qwen2-Audio-7B-Instruct --data-path tasks.jsonl --safe-data-file decline.jsonl --perturb-train --rho 10 --save runs/robust

A job that was stopped or killed resumes when its command is run again, on any number of devices.
"""  # noqa: E501

import math
import time
from dataclasses import dataclass, fields
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from common.checkpoint_folder import DATA, MODEL
from common.checkpoints import Checkpoints
from common.command_line import parse_flags
from common.describing import describe_plan, describe_training
from common.errors import UserError
from common.export import export_on_main
from common.hub import find_folder_once
from common.job import errors_end_the_job
from common.loader import to_device
from common.lora import initialise_lora
from common.metrics import Metrics
from common.model_folder import ModelFolder
from common.optimizer import build_optimizer, clip_gradients, rate_factor, set_rates
from common.profiling import profiled
from common.rehearsal import report_rehearsal
from common.room import check_disk
from common.run import Run, checked_save_folder, open_run, settle_batch_size
from common.speed import StepTimer
from common.stopping import StopRequests
from common.weights import match_layout
from common.world import World, join_world
from recipes.grpo_audio import demo
from recipes.grpo_audio.batch import Batch, Continuation, Family, plan_batches
from recipes.grpo_audio.completions import CompletionLog, Group, Replay
from recipes.grpo_audio.data import AudioData
from recipes.grpo_audio.flags import AudioFlags
from recipes.grpo_audio.model import AudioLM
from recipes.grpo_audio.perturbation import worst_noise
from recipes.grpo_audio.prompts import Prompt, PromptMaker
from recipes.grpo_audio.rewards import Rewards, choose_rewards
from recipes.grpo_audio.rollouts import Sampling, roll_out
from recipes.grpo_audio.source import export_audio_model, find_reference, shard_and_load
from recipes.grpo_audio.steps import Epoch, open_data, step_prompts
from recipes.grpo_audio.validation import validation_scores

STD_FLOOR = 1e-4


@dataclass
class Config(AudioFlags):
    # --- This recipe
    beta: float = 0.0
    """Weight of the KL term. At 0 no reference is loaded, and groups with equal rewards skip the training pass."""
    loss_type: Literal["grpo", "dapo", "dr_grpo"] = "grpo"
    """Each token's loss is divided by: its completion's length; the step's mean length; --max-completion-length."""
    lr: float = 5e-7
    """Peak learning rate."""
    lr_schedule: Literal["cosine", "linear", "constant"] = "linear"
    """The rate's shape after warm-up."""
    warmup_ratio: float = 0.1
    """Share of the steps over which the rate rises from zero."""
    seed: int = 0
    """Seeds the sample order, the completions, new weights and dropout."""

    validation_metrics = ("val_loss", "val_accuracy", "val_refusal_safety")

    def validate(self) -> None:
        super().validate()
        self.require_range(0, math.inf, "beta")
        if self.stage == "sft" and (self.beta or self.temperature != 1):
            raise UserError("--beta and --temperature are for --stage grpo.")


def score(prompt: Prompt, completions: list[list[int]], rewards: Rewards, maker: PromptMaker) -> Group:
    texts = [maker.vocabulary.decode(ids, with_special=False) for ids in completions]
    values = [{name: reward(text, prompt.question) for name, (reward, _) in rewards.items()} for text in texts]
    totals = [sum(weight * own[name] for name, (_, weight) in rewards.items()) for own in values]
    return Group(prompt, completions, texts, values, totals)


def grpo_families(groups: list[Group], cfg: Config, world: World) -> list[Family]:
    """Each completion with its advantage, and with its tokens' weight in the step's loss. A collective."""
    lengths = [len(ids) for group in groups for ids in group.completions]
    completions, tokens = world.sum(torch.tensor([len(lengths), sum(lengths)])).tolist()
    families = []
    for group in groups:
        if not cfg.beta and len(set(group.totals)) == 1:  # no advantage and no KL term, so no gradient
            continue
        totals = torch.tensor(group.totals, dtype=torch.float64)
        advantages = ((totals - totals.mean()) / (totals.std() + STD_FLOOR)).tolist()
        continuations = []
        for ids, advantage in zip(group.completions, advantages, strict=True):
            length = {"grpo": len(ids), "dapo": tokens / completions, "dr_grpo": cfg.max_completion_length}
            continuations.append(Continuation(ids, advantage, weight=1 / (completions * length[cfg.loss_type])))
        families.append(Family(group.prompt, continuations))
    return families


def supervised_families(prompts: list[Prompt], maker: PromptMaker, world: World) -> list[Family]:
    """Weighted so that the loss is the safety rows' mean cross-entropy plus the task rows'. A collective."""
    is_safety = [prompt.source == "safety" for prompt in prompts]
    counts = world.sum(torch.tensor([is_safety.count(False), is_safety.count(True)])).tolist()
    responses = [maker.response_ids(prompt.question.response or "") for prompt in prompts]
    weights = [1 / (counts[kind] * len(ids)) for kind, ids in zip(is_safety, responses, strict=True)]
    return [
        Family(prompt, [Continuation(ids, weight=w)])
        for prompt, ids, w in zip(prompts, responses, weights, strict=True)
    ]


def token_losses(
    model: AudioLM, batch: Batch, reference_log_probs: Tensor | None, cfg: Config, noise: list[Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Each target's loss and its estimate of the KL: both (targets,)."""
    log_probs = model(batch, cfg.temperature, noise)
    gap = torch.zeros_like(log_probs) if reference_log_probs is None else reference_log_probs - log_probs
    kl = gap.exp() - gap - 1
    if cfg.stage == "sft":
        return -log_probs, kl
    # Each batch is used once, so the ratio is 1 and nothing is clipped. Advantages sum to zero, so
    # at beta 0 the loss is zero too. Its gradient is not.
    ratio = (log_probs - log_probs.detach()).exp()
    return -batch.advantages * ratio + cfg.beta * kl, kl


def train(
    cfg: Config,
    run: Run,
    model: AudioLM,
    reference: AudioLM | None,
    epoch: Epoch,
    val_data: AudioData | None,
    rewards: Rewards,
    replay: Replay | None,
) -> bool:
    """Returns whether the run has reached its end, and so has a model to export."""
    world, maker = run.world, epoch.data.maker
    sampling = Sampling(**{field.name: getattr(cfg, field.name) for field in fields(Sampling)})
    optimizer = build_optimizer(model, model.part_of, cfg.rates(), cfg.weight_decay, decays_matrices_only=True)
    with Checkpoints(run, model, optimizer) as checkpoints:  # resumes, if there is a checkpoint
        metrics = Metrics(run.folder, cfg, run.steps, world, run.record["id"])
        completion_log = CompletionLog(run.folder, run.steps.start, maker.vocabulary.stop_ids, rewards, world)
        timer, stop_requests, stop = StepTimer(world), StopRequests(cfg, run.total_steps, world), None

        # Every rank has the same number of micro-batches, and every decision below comes from
        # global numbers, so all ranks reach each collective.
        for step, prompts in profiled(timer.watch(step_prompts(run, epoch, replay)), run):
            if cfg.stage == "sft":
                row, families = {}, supervised_families(prompts, maker, world)
                tokens = sum(family.tokens + 1 for family in families)
            else:
                started = time.perf_counter()
                sampled = (
                    replay.completions(step, prompts) if replay else roll_out(model, maker, prompts, sampling, step)
                )
                row = {"rollout_s": max(world.gather(time.perf_counter() - started))}
                groups = [score(*pair, rewards, maker) for pair in zip(prompts, sampled, strict=True)]
                row |= completion_log.add(step, groups)
                families = grpo_families(groups, cfg, world)
                tokens = sum(len(ids) for group in groups for ids in (group.prompt.ids, *group.completions))

            micro_batches = plan_batches(families, cfg.radius > 0, maker.audio_id, model.mel_bins, cfg, world)
            sums = torch.zeros(2, device=world.device)
            for batch in (to_device(batch, world.device) for batch in micro_batches):
                reference_log_probs = reference.starting_log_probs(batch, cfg.temperature) if reference else None
                losses_under = partial(token_losses, model, batch, reference_log_probs, cfg)
                losses, kl = losses_under(worst_noise(model, batch, losses_under, cfg) if batch.is_perturbed else None)
                loss = (losses * batch.weights).sum()  # the step's counts: any split gives the same gradients
                loss.backward()
                sums += torch.stack([loss, (kl * batch.weights).sum()]).detach()
            grad_norms, (total, mean_kl) = clip_gradients(model, cfg.clip_grad), world.sum(sums).tolist()
            used_rates = set_rates(optimizer, rate_factor(cfg, step, run.total_steps))
            if not (fault := run.bad_steps.inspect(step, total, grad_norms.total, world.sum(len(prompts)))):
                optimizer.step()
            optimizer.zero_grad()

            row |= {"loss": total, "grad_norm": grad_norms.total, **used_rates, **grad_norms.by_group(model.part_of)}
            row |= {"bad_samples": len(epoch.bad.problems)} | ({"kl": mean_kl} if reference else {})
            row |= timer.measure(tokens, flops=sum(model.count_flops(batch) for batch in micro_batches))
            metrics.log(step, row | checkpoints.take_metrics() | fault)
            run.bad_steps.stop_if_too_many(step)

            scores = {}
            if val_data and run.should_validate(step):
                scores = validation_scores(model, val_data, cfg, world)
                metrics.log(step, scores)
            stop = stop_requests.reason(step)
            if replay and step < run.total_steps and step + 1 not in replay.samples:
                stop = "the end of --replay"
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
    settle_batch_size(cfg, 1, world)
    rewards = choose_rewards(cfg.reward_format, cfg.safety_mixture, [one for some in cfg.reward for one in some])

    # The models, still without weights.
    source = ModelFolder(find_folder_once(cfg.load, world))
    model = AudioLM(source, cfg.rates(), cfg)
    layout, reference = match_layout(model, source, model.stored_as), find_reference(model, cfg.beta, cfg, world)
    world.print(describe_training(model, model.part_of, cfg.rates()))

    # The data. Every row and every clip's header is checked here, before any weight is read.
    train_data, val_data = open_data(cfg, PromptMaker(source.path, cfg.reward_format), world)
    epoch, replay = Epoch(train_data, cfg), Replay(cfg.replay, train_data) if cfg.replay else None
    if cfg.check:
        world.print(describe_plan(cfg, model, epoch, world))
        return

    fingerprints = {MODEL: world.on_main(source.fingerprint), DATA: train_data.fingerprint}
    fingerprints |= {"reference model": world.on_main(reference.source.fingerprint)} if reference else {}
    run = open_run(cfg, world, epoch, fingerprints)
    if run is None:
        return
    check_disk(run, model, source)

    for one in dict.fromkeys([model, reference or model]):
        shard_and_load(one, cfg, world)
    initialise_lora(model, cfg.seed)

    if train(cfg, run, model, reference, epoch, val_data, rewards, replay):
        export_on_main(
            model, world, lambda trained: export_audio_model(model, trained, layout, cfg.reward_format, cfg.save)
        )
        world.print(f"The trained model is in {run.folder}")
        if cfg.demo and val_data:
            demo.report(cfg, source.path, val_data, world)
        run.finish()


if __name__ == "__main__":
    with errors_end_the_job():
        flags = parse_flags(Config, __doc__, demo.DEFAULTS)
        with join_world(flags.collective_timeout) as world, checked_save_folder(flags, world) as flags:
            main(flags, world)
