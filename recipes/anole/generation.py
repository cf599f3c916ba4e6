"""Chameleon's sampling: pictures under three-branch guidance, text between them, in batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from common.distributed.attention import sample_boundaries
from recipes.anole.model import Anole
from recipes.anole.source import RowFormat
from recipes.anole.vocabulary import Vocabulary
from recipes.shared.decoding import KeyValueCache, decode, sample


@dataclass
class Sampling:
    # --- Sampling
    text_scale: float = 3.0
    """Guidance towards the whole context."""
    image_scale: float = 1.2
    """Guidance towards earlier pictures."""
    image_temperature: float = 0.7
    """Divides the logits of a picture's codes."""
    text_temperature: float = 1.0
    """Divides the logits of text."""
    top_p: float = 0.9
    """Sample among the likeliest tokens that reach this probability."""
    repetition_penalty: float = 1.2
    """For text, on every id so far."""
    greedy: bool = False
    """Take the likeliest token instead of sampling."""
    max_seq_len: int = 4096
    """Most tokens in an interleaved sequence, with its prompt."""


def frame_prompt(ids: list[int], vocabulary: Vocabulary, row_format: RowFormat | None, for_image: bool) -> list[int]:
    """As the model's training rows were; with no record of them, as Meta's code prompts."""
    if row_format == "original":
        return ids
    return [vocabulary.bos, *ids, *([vocabulary.eot] if for_image or row_format == "prompt" else [])]


def guide(whole: Tensor, images_only: Tensor, nothing: Tensor, options: Sampling) -> Tensor:
    return nothing + options.image_scale * (images_only - nothing) + options.text_scale * (whole - images_only)


class Generator:
    """Each sequence has a seed of its own, so its result does not depend on what shares its batch."""

    def __init__(self, model: Anole, options: Sampling) -> None:
        self.model, self.options, self.vocabulary = model, options, model.vocabulary
        self.device = model.lm_head.weight.device

    @torch.no_grad()
    def images(self, contexts: list[list[int]], seeds: Sequence[int]) -> list[list[int]]:
        """The ids of one picture's codes after each context."""
        v, options = self.vocabulary, self.options
        whole = [ids if ids[-1:] == [v.boi] else [*ids, v.boi] for ids in contexts]
        images_only = [[id_ for id_ in ids if id_ == v.bos or v.first_code <= id_ <= v.boi] for ids in whole]
        nothing = [[v.bos, v.boi] if ids[0] == v.bos else [v.boi] for ids in whole]
        branches = [whole, nothing] if images_only == nothing else [whole, images_only, nothing]
        uniforms = self._uniforms(whole, seeds, v.codes_per_image)
        temperature = 0 if options.greedy else options.image_temperature

        def pick(logits: Tensor, step: Tensor) -> Tensor:
            by_branch = logits.unflatten(0, (len(branches), -1))  # (branches, pictures, codes)
            guided = guide(by_branch[0], by_branch[1], by_branch[-1], options)
            picked = sample(guided, uniforms.index_select(1, step), temperature, options.top_p)
            return (picked + v.first_code).repeat(len(branches))

        prompts = [ids for branch in branches for ids in branch]
        return self._decode(prompts, v.codes_per_image, pick, codes_only=True)[: len(contexts)]

    @torch.no_grad()
    def texts(self, contexts: list[list[int]], seeds: Sequence[int]) -> list[list[int]]:
        """Text after each context, through the first end of sequence or beginning of a picture."""
        v, options = self.vocabulary, self.options
        steps = options.max_seq_len - min(map(len, contexts))
        uniforms = self._uniforms(contexts, seeds, steps)
        is_barred, is_seen = torch.ones(v.size, dtype=torch.bool), torch.zeros(len(contexts), v.size, dtype=torch.bool)
        is_barred[[*v.text_ids, v.eos, v.boi]] = False
        for row, ids in enumerate(contexts):
            is_seen[row, ids] = True
        # From this step on, a picture would no longer fit.
        last_start = torch.tensor([options.max_seq_len - v.codes_per_image - 2 - len(ids) for ids in contexts])
        is_boi = torch.arange(v.size) == v.boi
        is_barred, is_seen, last_start, is_boi = (x.to(self.device) for x in (is_barred, is_seen, last_start, is_boi))
        temperature, penalty = 0 if options.greedy else options.text_temperature, options.repetition_penalty

        def pick(logits: Tensor, step: Tensor) -> Tensor:
            logits = torch.where(is_seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
            logits = logits.masked_fill(is_barred | (is_boi & (step >= last_start)[:, None]), -torch.inf)
            picked = sample(logits, uniforms.index_select(1, step), temperature, options.top_p)
            is_seen.scatter_(1, picked[:, None], True)
            return picked

        texts = self._decode(contexts, steps, pick, codes_only=False, stop_ids=[v.eos, v.boi])
        return [text[: options.max_seq_len - len(ids)] for text, ids in zip(texts, contexts, strict=True)]

    def interleaved(self, prompts: list[list[int]], seeds: Sequence[int]) -> list[list[int]]:
        """What follows each prompt: text and pictures in turn, to the end of sequence or the length limit."""
        v, sequences = self.vocabulary, [list(ids) for ids in prompts]

        def extend(rows: list[int], generate: Callable[..., list[list[int]]], ending: list[int]) -> None:
            results = generate([sequences[row] for row in rows], [seeds[row] for row in rows]) if rows else []
            for row, ids in zip(rows, results, strict=True):
                sequences[row] += ids + ending

        while rows := [
            n for n, ids in enumerate(sequences) if ids[-1] != v.eos and len(ids) < self.options.max_seq_len
        ]:
            extend([row for row in rows if sequences[row][-1] != v.boi], self.texts, [])
            extend([row for row in rows if sequences[row][-1] == v.boi], self.images, [v.eoi])
        return [ids[len(prompt) :] for ids, prompt in zip(sequences, prompts, strict=True)]

    def _uniforms(self, contexts: list[list[int]], seeds: Sequence[int], steps: int) -> Tensor:
        """(sequences, steps). The context's length tells one stretch of a sequence from the next."""
        streams = (
            np.random.RandomState([seed % 2**32, seed >> 32, len(ids)])
            for ids, seed in zip(contexts, seeds, strict=True)
        )
        return torch.from_numpy(np.stack([stream.random_sample(steps) for stream in streams])).float().to(self.device)

    def _decode(
        self,
        prompts: list[list[int]],
        steps: int,
        pick: Callable[[Tensor, Tensor], Tensor],
        codes_only: bool,
        stop_ids: Sequence[int] = (),
    ) -> list[list[int]]:
        model, lengths = self.model, [len(ids) for ids in prompts]
        cache, boundaries = KeyValueCache(lengths, steps, self.device), sample_boundaries(lengths).to(self.device)
        ids = torch.tensor([id_ for prompt in prompts for id_ in prompt], device=self.device)
        positions = torch.cat([torch.arange(length) for length in lengths]).to(self.device)
        hidden = model.hidden_for_decoding(ids, positions, boundaries, max(lengths), cache)[boundaries[1:] - 1]

        def next_logits(ids: Tensor) -> Tensor:
            return model.logits(model.hidden_for_decoding(ids, cache.lengths, boundaries, 1, cache), codes_only)

        return decode(model.logits(hidden, codes_only), next_logits, pick, cache, stop_ids)
