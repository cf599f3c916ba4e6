"""Teach one language model to write and to retrieve: its state at a marker is a search vector. See docs/onegen.md.

A tiny model and a made-up knowledge base, on any machine:

    python train_onegen.py --demo --save runs/demo-onegen

A workflow file of the original's, unchanged, on eight GPUs; then an index, and a question:

    torchrun --nproc-per-node 8 train_onegen.py --workflow workflow.json --save runs/onegen

    torchrun --nproc-per-node 8 -m recipes.onegen.index --load runs/onegen --db-path db.jsonl --output db.safetensors

    python -m recipes.onegen.ask --load runs/onegen --index db.safetensors --question "Who kept the lamp?"

Flags override the file. Here 256 negatives are shared by each group of 32 records:

    torchrun --nproc-per-node 8 train_onegen.py --workflow workflow.json --loss-type InfoNCE --group-size 32 --n-neg-per-pos 8 --lora-rank 16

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
from common.errors import UserError
from common.export import export_on_main
from common.job import errors_end_the_job
from common.loader import to_device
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
from recipes.onegen import demo
from recipes.onegen.batch import Batch
from recipes.onegen.bundles import Anchors, Bundle, load_bundles, validation_bundles
from recipes.onegen.flags import DataFlags
from recipes.onegen.inputs import open_data, open_source
from recipes.onegen.model import OneGen
from recipes.onegen.queries import Queries
from recipes.onegen.recall import retrieval_scores
from recipes.onegen.source import export_onegen


@dataclass
class Config(DataFlags):
    # --- This recipe
    loss_type: Literal["BPR", "InfoNCE"] = "BPR"
    """BPR: each anchor against its own negatives. InfoNCE: against all the documents of its group."""
    temperature: float = 0.02
    """InfoNCE's."""
    lambda_g: float = 1.0
    """Weight of the generation loss."""
    lambda_r: float = 1.0
    """Weight of the retrieval loss."""
    lr: float = 5e-5
    """Peak learning rate."""
    lr_schedule: Literal["cosine", "linear", "constant"] = "linear"
    """The rate's shape after warm-up."""
    seed: int = 42
    """Seeds the sample order, the draws of anchors and negatives, new weights and dropout."""

    validation_metrics = (
        *("val_loss", "val_generation_loss", "val_retrieval_loss"),
        *("val_recall@1", "val_recall@5", "val_mrr"),
    )

    def validate(self) -> None:
        super().validate()
        self.require_range(0, math.inf, "lambda_g", "lambda_r")
        if self.loss_type == "BPR":
            self.require_range(1, math.inf, "n_neg_per_pos")
        else:
            self.require_range(1e-6, math.inf, "temperature")
        if self.legacy_bpr and self.loss_type != "BPR":
            raise UserError("--legacy-bpr needs --loss-type BPR. The original's InfoNCE is the same as ours.")

    def rates(self) -> dict[str, float]:
        """The peak rate of each part that learns."""
        return {"llm": self.lr}


def summed_retrieval_loss(vectors: Tensor, anchors: Anchors, cfg: Config) -> Tensor:
    """Summed over the anchors, from a bundle's vectors (slots, width)."""
    vectors = vectors if cfg.legacy_bpr else F.normalize(vectors, dim=-1, eps=1e-8)
    queries, positives, negatives = vectors[anchors.queries], vectors[anchors.positives], vectors[anchors.negatives]
    if cfg.loss_type == "BPR":
        margins = (queries[:, None] * (positives[:, None] - negatives)).sum(-1)  # (anchors, negatives)
        return -F.logsigmoid(margins).mean(1).sum()

    slots = torch.cat([anchors.positives, anchors.negatives.flatten()])  # (candidates,), anchor i's positive at i
    groups = torch.cat([anchors.groups, anchors.groups.repeat_interleave(cfg.n_neg_per_pos)])
    scores = queries @ vectors[slots].T / cfg.temperature  # (anchors, candidates)
    own = torch.arange(len(queries), device=vectors.device)
    # Another anchor may have the same positive, which is then no negative of this one.
    is_twin = (anchors.positives[:, None] == slots) & (own[:, None] != torch.arange(len(slots), device=own.device))
    scores = scores.masked_fill(is_twin | (anchors.groups[:, None] != groups), -math.inf)
    return (scores.logsumexp(1) - scores[own, own]).sum()


@torch.no_grad()
def vectors_of(model: OneGen, micro_batches: list[Batch], bundle: Bundle, world: World) -> Tensor:
    """(slots, width): the vectors that these passes give, and zeros for the bundle's others."""
    vectors = torch.zeros(bundle.slots, model.width, device=world.device)
    for batch in micro_batches:
        vectors.index_copy_(0, batch.slots, model(batch, vectors_only=True)[1])
    return vectors


def mean_losses(sums: Tensor, targets: float, anchors: int, cfg: Config, prefix: str = "") -> dict[str, float]:
    generation, retrieval = (total / max(n, 1) for total, n in zip(sums.tolist(), (targets, anchors), strict=True))
    loss = cfg.lambda_g * generation + cfg.lambda_r * retrieval
    return {f"{prefix}loss": loss, f"{prefix}generation_loss": generation, f"{prefix}retrieval_loss": retrieval}


@torch.no_grad()
def validation_scores(model: OneGen, data: Queries, cfg: Config, world: World) -> dict[str, float]:
    model.eval()
    sums, targets, anchors = torch.zeros(2, device=world.device), 0, 0
    for bundle in validation_bundles(data, cfg, world):
        vectors = vectors_of(model, [], bundle, world)
        for batch in (to_device(batch, world.device) for batch in bundle.micro_batches):
            log_probs, own_vectors = model(batch)
            vectors.index_copy_(0, batch.slots, own_vectors)
            sums[0] -= log_probs.sum()
            targets += len(log_probs)
        sums[1] += summed_retrieval_loss(world.sum(vectors), to_device(bundle.anchors, world.device), cfg) / world.size
        anchors += len(bundle.anchors.queries)
    scores = mean_losses(world.sum(sums), world.sum(targets), anchors, cfg, "val_")
    scores |= retrieval_scores(model, data, cfg, world)
    model.train()
    return scores


def train(cfg: Config, run: Run, model: OneGen, train_data: Queries, val_data: Queries | None) -> bool:
    """Returns whether the run has reached its end, and so has a model to export."""
    world = run.world
    optimizer = build_optimizer(model, model.part_of, cfg.rates(), cfg.weight_decay)
    with Checkpoints(run, model, optimizer) as checkpoints:  # resumes, if there is a checkpoint
        metrics = Metrics(run.folder, cfg, run.steps, world, run.record["id"])
        timer, stop_requests, stop = StepTimer(world), StopRequests(cfg, run.total_steps, world), None

        # Every rank has the same number of micro-batches, and every decision below comes from
        # global numbers, so all ranks reach each collective.
        batches = load_bundles(train_data, ((step, run.order.of_step(step)) for step in run.steps), cfg, world)
        for step, bundles in profiled(timer.watch(batches), run):
            micro_batches = [batch for bundle in bundles for batch in bundle.micro_batches]
            targets = int(world.sum(sum(len(batch.target_ids) for batch in micro_batches)))
            anchors = sum(len(bundle.anchors.queries) for bundle in bundles)
            sums = torch.zeros(2, device=world.device)
            for bundle in bundles:
                # The retrieval loss needs all of a group's vectors at once. Where a group takes several
                # passes, all but the first are run ahead without a graph, and again for their gradients.
                first, *others = (to_device(batch, world.device) for batch in bundle.micro_batches)
                vectors = vectors_of(model, others, bundle, world)
                for batch in (first, *others):
                    log_probs, own_vectors = model(batch)  # (targets,), (markers, width)
                    if batch is first:
                        vectors = world.sum(vectors.index_copy(0, batch.slots, own_vectors)).requires_grad_()
                        retrieval = summed_retrieval_loss(vectors, to_device(bundle.anchors, world.device), cfg)
                        (gradients,) = torch.autograd.grad(retrieval, vectors)
                        sums[1] += retrieval.detach() / world.size  # every rank has computed all of it
                    # Divided by the whole step's counts, so that any split gives the same gradients.
                    loss = cfg.lambda_g * -log_probs.sum() / max(targets, 1)
                    loss = loss + cfg.lambda_r * (own_vectors * gradients[batch.slots]).sum() / max(anchors, 1)
                    loss.backward()
                    sums[0] -= log_probs.detach().sum()
            grad_norms = clip_gradients(model, cfg.clip_grad)
            row = mean_losses(world.sum(sums), targets, anchors, cfg)
            used_rates = set_rates(optimizer, rate_factor(cfg, step, run.total_steps))
            if not (fault := run.bad_steps.inspect(step, row["loss"], grad_norms.total, targets + anchors)):
                optimizer.step()
            optimizer.zero_grad()

            row |= {"grad_norm": grad_norms.total, **used_rates, "targets": targets, "anchors": anchors}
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
    settle_batch_size(cfg, cfg.group_size * cfg.gradient_accumulation_steps, world)

    # The model, still without weights.
    source = open_source(cfg, world)
    model = OneGen(source.sizes, source.special_ids, cfg)
    layout = match_layout(model, source.weights, model.stored_as)
    world.print(f"{len(source.weights.new_ids)} new tokens.")
    world.print(describe_training(model, model.part_of, cfg.rates()))

    # The data. Every record is checked here, before any weight is read.
    train_data, val_data = open_data(cfg, source.vocabulary, world)
    if cfg.lambda_r and train_data.has_lost_every_anchor:
        raise UserError("no marker has a positive and negatives, so retrieval cannot learn. To go on: --lambda-r 0.")
    if cfg.check:
        world.print(describe_plan(cfg, model, train_data, world))
        return

    fingerprints = {MODEL: world.on_main(source.folder.fingerprint), DATA: train_data.records.fingerprint}
    fingerprints |= {"document file": train_data.documents.records.fingerprint}
    run = open_run(cfg, world, train_data, fingerprints | {"tokenizer": source.vocabulary.fingerprint()})
    if run is None:
        return
    check_disk(run, model, source.weights)

    # Shard first, so that each rank reads only its own slices.
    tune_blocks([*model.blocks, model.target_log_probs], cfg, world.device)
    shard(model, model.blocks, cfg, world)
    load_weights(model, source.weights, layout)
    initialise_lora(model, cfg.seed)

    if train(cfg, run, model, train_data, val_data):
        export_on_main(model, world, lambda trained: export_onegen(model, trained, source, layout, vars(cfg), cfg.save))
        world.print(f"The trained model is in {run.folder}")
        if cfg.demo and val_data:
            demo.report(cfg, source, val_data, world)
        run.finish()


if __name__ == "__main__":
    with errors_end_the_job():
        flags = parse_flags(Config, __doc__, demo.DEFAULTS)
        with join_world(flags.collective_timeout) as world, checked_save_folder(flags, world) as flags:
            main(flags, world)
