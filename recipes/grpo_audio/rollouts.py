"""Completions from the current weights, through our own cached decoder."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor

from common.data.loader import to_device
from common.distributed.sharding import gathered
from recipes.grpo_audio.batch import PromptWithCompletions, pack
from recipes.grpo_audio.model import AudioLM
from recipes.grpo_audio.prompts import Prompt, PromptMaker
from recipes.shared.decoding import KeyValueCache, decode, sample

SOURCES = ("task", "safety", "original", "validation")


@dataclass(frozen=True)
class Sampling:
    max_completion_length: int
    rollout_batch_size: int
    num_generations: int = 1
    temperature: float = 0.0  # 0: the likeliest token
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0


@torch.no_grad()
def roll_out(
    model: AudioLM, maker: PromptMaker, prompts: Sequence[Prompt], sampling: Sampling, step: int = 0
) -> list[list[list[int]]]:
    """Each prompt's completions, through their first end token. They depend on the seed, the step and the row alone.

    Gathering the weights is the one collective. After it each rank goes at its own pace.
    """
    was_training, count = model.training, sampling.num_generations
    at_once, completions = max(1, sampling.rollout_batch_size // count), []
    with gathered(model.eval()):
        for start in range(0, len(prompts), at_once):
            completions += _complete(model, maker, prompts[start : start + at_once], sampling, step)
    model.train(was_training)
    return [completions[start : start + count] for start in range(0, len(completions), count)]


def _complete(
    model: AudioLM, maker: PromptMaker, prompts: Sequence[Prompt], sampling: Sampling, step: int
) -> list[list[int]]:
    device, count, longest = model.lm_head.weight.device, sampling.num_generations, sampling.max_completion_length
    batch = to_device(
        pack([PromptWithCompletions(prompt) for prompt in prompts], maker.audio_id, model.mel_bins), device
    )
    prompt_cache = KeyValueCache(batch.lengths, 0, device)
    first_logits = model.logits(model.hidden(batch, cache=prompt_cache)[batch.boundaries[1:] - 1])  # (prompts, ids)
    # A placeholder has no clip to stand for, and the table's spare rows have no token.
    ids = torch.arange(first_logits.size(1), device=device)
    is_barred = (ids == maker.audio_id) | (ids >= maker.vocabulary.size)
    seeds = [[sampling.seed % 2**32, sampling.seed >> 32, step, SOURCES.index(one.source), one.row] for one in prompts]
    draws = np.concatenate([RandomState(seed).random_sample((count, longest)) for seed in seeds])

    def decode_some(sequences: range) -> list[list[int]]:
        owners = [sequence // count for sequence in sequences]
        cache = prompt_cache.branch(len(sequences) // len(prompts), longest)
        uniforms = torch.from_numpy(draws[sequences]).float().to(device)

        def pick(logits: Tensor, position: Tensor) -> Tensor:
            options = (sampling.temperature, sampling.top_p, sampling.top_k)
            return sample(logits.masked_fill(is_barred, -torch.inf), uniforms.index_select(1, position), *options)

        def next_logits(ids: Tensor) -> Tensor:
            return model.logits(model.hidden_after(ids, cache))

        return decode(first_logits[owners], next_logits, pick, cache, sorted(maker.vocabulary.stop_ids))

    # Several prompts fit in one batch whole. Only a lone prompt's completions can need several.
    everyone, size = range(len(draws)), sampling.rollout_batch_size
    return [ids for start in everyone[::size] for ids in decode_some(everyone[start : start + size])]
