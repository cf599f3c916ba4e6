"""Validation: greedy answers, judged as `evaluate` does, and the loss on the rows' own answers."""

import math
from dataclasses import replace
from statistics import fmean

import torch

from common.data.loader import to_device, validation_batches
from common.distributed.world import World
from recipes.grpo_audio.batch import Completion, PromptWithCompletions, plan_batches
from recipes.grpo_audio.data import AudioData
from recipes.grpo_audio.flags import AudioFlags
from recipes.grpo_audio.judging import summarise
from recipes.grpo_audio.model import AudioLM
from recipes.grpo_audio.rewards import Rewards, reward_values
from recipes.grpo_audio.rollouts import Sampling, roll_out
from recipes.grpo_audio.steps import ONE_PASS
from recipes.shared.rewards.calling import Call
from recipes.shared.rewards.watchdog import watching_rewards
from recipes.shared.rollouts.groups import without_none


@torch.no_grad()
def validation_scores(
    model: AudioLM, data: AudioData, cfg: AudioFlags, world: World, rewards: Rewards | None = None
) -> dict[str, float]:
    """Every rank must call this."""
    maker = data.maker
    greedy = Sampling(cfg.max_completion_length, cfg.rollout_batch_size)
    batching = replace(cfg, micro_batch_tokens=ONE_PASS, micro_batch_size=cfg.rollout_batch_size)
    texts = {}  # this rank's greedy answers, by row
    sums = torch.zeros(2, device=world.device)  # the examples' summed loss, and their count
    model.eval()
    for prompts in validation_batches(data, batching, world):
        completions = roll_out(model, maker, prompts, greedy)
        for prompt, (ids,) in zip(prompts, completions, strict=True):
            texts[prompt.row] = maker.vocabulary.decode(ids, with_special=False)

        examples = []
        for prompt in prompts:
            if answer := prompt.question.response or prompt.question.solution:
                wanted = Completion(maker.answer_ids(prompt.question, answer), targets_in_prompt=prompt.earlier_answers)
                examples.append(PromptWithCompletions(prompt, [wanted]))
        for batch in plan_batches(
            examples, perturbs=False, audio_id=maker.audio_id, mel_bins=model.mel_bins, cfg=cfg, world=world
        ):
            batch = to_device(batch, world.device)
            sums[0] -= (model(batch) * batch.shares).sum()
        sums[1] += len(examples)
    model.train()

    summed_loss, example_count = world.sum(sums).tolist()
    all_texts = {}
    for texts_of_rank in world.gather(texts):
        all_texts.update(texts_of_rank)
    rows = data.files["validation"].rows  # also those that were skipped, which count as wrong
    scores = summarise((data.question("validation", row), all_texts.get(row)) for row in rows)
    if rewards and "safety" in rewards:
        scores |= _mean_safety({"safety": rewards["safety"]}, texts, data, world)
    losses = {"val_loss": summed_loss / example_count} if example_count else {}  # safety rows may have no answer
    return losses | {f"val_{name}": score for name, score in scores.items()}


def _mean_safety(rewards: Rewards, texts: dict[int, str], data: AudioData, world: World) -> dict[str, float]:
    """The safety reward of training, which may be --safety-reward's, on the safety rows. Every rank must call this."""
    calls = [
        Call(text, data.question("validation", row), data.place_of("validation", row), 0) for row, text in texts.items()
    ]
    with watching_rewards(world):
        own = reward_values(rewards, [call for call in calls if call.context.kind == "safety"])
    values = without_none(by_name["safety"] for of_rank in world.gather(own) for by_name in of_rank)
    return {"safety": math.copysign(1, rewards["safety"][1]) * fmean(values)} if values else {}  # higher is better
