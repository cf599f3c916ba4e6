"""Validation: greedy answers, judged as `evaluate` does, and the loss on the rows' own answers."""

import math
from dataclasses import replace

import torch

from common.data.loader import to_device, validation_batches
from common.distributed.world import World
from recipes.grpo_audio.batch import Completion, PromptWithCompletions, plan_batches
from recipes.grpo_audio.data import AudioData
from recipes.grpo_audio.flags import AudioFlags
from recipes.grpo_audio.judging import summarise
from recipes.grpo_audio.model import AudioLM
from recipes.grpo_audio.rollouts import Sampling, roll_out
from recipes.grpo_audio.steps import ONE_PASS


@torch.no_grad()
def validation_scores(model: AudioLM, data: AudioData, cfg: AudioFlags, world: World) -> dict[str, float]:
    """A collective."""
    maker, greedy = data.maker, Sampling(cfg.max_completion_length, cfg.rollout_batch_size)
    texts, sums = {}, torch.zeros(2, device=world.device)
    model.eval()
    for prompts in validation_batches(
        data, replace(cfg, micro_batch_tokens=ONE_PASS, micro_batch_size=cfg.rollout_batch_size), world
    ):
        for prompt, (ids,) in zip(prompts, roll_out(model, maker, prompts, greedy), strict=True):
            texts[prompt.row] = maker.vocabulary.decode(ids, with_special=False)
        answered = [
            (prompt, text) for prompt in prompts if (text := prompt.question.response or prompt.question.solution)
        ]
        families = [PromptWithCompletions(prompt, [Completion(maker.response_ids(text))]) for prompt, text in answered]
        for batch in (
            to_device(one, world.device)
            for one in plan_batches(families, False, maker.audio_id, model.mel_bins, cfg, world)
        ):
            sums[0] -= (model(batch) * batch.shares).sum()
        sums[1] += len(families)
    model.train()
    (total, count), everyones = (
        world.sum(sums).tolist(),
        {row: text for share in world.gather(texts) for row, text in share.items()},
    )
    rows = range(data.files["validation"].used)  # also those that were skipped, which count as wrong
    scores = summarise((data.question("validation", row), everyones.get(row)) for row in rows)
    return {"val_loss": total / (count or math.nan)} | {f"val_{name}": score for name, score in scores.items()}
