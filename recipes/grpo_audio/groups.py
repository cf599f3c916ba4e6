"""From a step's prompts to its groups: sampling the completions, and rewarding them."""

import time
from typing import Any

from common.distributed.world import World
from recipes.grpo_audio.completions import Group, Replay
from recipes.grpo_audio.data import AudioData
from recipes.grpo_audio.model import AudioLM
from recipes.grpo_audio.prompts import Prompt, PromptMaker
from recipes.grpo_audio.rewards import Rewards, reward_values
from recipes.grpo_audio.rollouts import sample_groups
from recipes.shared.rewards.calling import Call, weighted_total
from recipes.shared.rewards.watchdog import watching_rewards
from recipes.shared.rollouts.sampling import Sampling, sampling_metrics

Completions = list[list[int]]  # of one prompt, as token ids


def sample_completions(
    model: AudioLM, maker: PromptMaker, prompts: list[Prompt], step: int, replay: Replay | None, cfg: Any, world: World
) -> tuple[list[list[list[int]]], dict[str, float]]:
    """The rollout: each prompt's completions as token ids, and the metrics of sampling. Every rank must call this."""
    if replay:
        return replay.completions(step, prompts), {"rollout_s": 0.0}
    started = time.perf_counter()
    groups = sample_groups(model, maker, prompts, Sampling.from_flags(cfg), step)
    metrics = sampling_metrics(groups, time.perf_counter() - started, world)
    return [[completion.ids for completion in group] for group in groups], metrics


def score_groups(
    prompts: list[Prompt], sampled: list[Completions], rewards: Rewards, data: AudioData, world: World
) -> list[Group]:
    """Every rank must call this. If a reward fails or hangs on one, all stop together, with a checkpoint."""
    places = [data.place_of(prompt.source, prompt.row) for prompt in prompts]
    with watching_rewards(world):
        return _scored(prompts, places, sampled, rewards, data.maker)


def score(prompt: Prompt, completions: Completions, rewards: Rewards, maker: PromptMaker) -> Group:
    """One group, on this rank alone."""
    (group,) = _scored([prompt], [f"{prompt.source} row {prompt.row}"], [completions], rewards, maker)
    return group


def _scored(
    prompts: list[Prompt], places: list[str], sampled: list[Completions], rewards: Rewards, maker: PromptMaker
) -> list[Group]:
    """All the groups go to each reward together, since a batched one is called once."""
    texts_by_prompt, calls = [], []
    for prompt, place, completions in zip(prompts, places, sampled, strict=True):
        texts = [maker.vocabulary.decode(ids, with_special=False) for ids in completions]
        texts_by_prompt.append(texts)
        calls += [Call(text, prompt.question, place, number) for number, text in enumerate(texts)]
    all_values = iter(reward_values(rewards, calls))

    weights = {name: weight for name, (_, weight) in rewards.items()}
    groups = []
    for prompt, completions, texts in zip(prompts, sampled, texts_by_prompt, strict=True):
        values = [next(all_values) for _ in texts]
        totals = [weighted_total(by_name, weights) for by_name in values]
        groups.append(Group(prompt, completions, texts, values, totals))
    return groups
