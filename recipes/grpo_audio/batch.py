"""Prompts and their continuations, packed into one pass in which each clip and each prompt is computed once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.data.packing import plan_passes
from common.distributed.attention import SharedKeys, sample_boundaries
from common.distributed.world import World
from common.flags import CommonFlags
from recipes.grpo_audio.prompts import Prompt, audio_tokens

BLANK_FRAMES = 8


class Continuation(NamedTuple):
    ids: list[int]
    advantage: float = 0.0
    weight: float = 0.0  # of each of its tokens in the step's loss


class Family(NamedTuple):
    prompt: Prompt
    continuations: Sequence[Continuation] = ()

    @property
    def tokens(self) -> int:
        """In a pass. A continuation's last token predicts nothing, so it is left out."""
        return len(self.prompt.ids) + sum(len(one.ids) - 1 for one in self.continuations)


class Families(NamedTuple):
    """Which family each position belongs to."""

    in_encoder: Tensor  # (encoder positions,)
    in_decoder: Tensor  # (tokens,)


class Batch(NamedTuple):
    features: Tensor  # (clips, mel bins, frames); only the two convolutions see its padding
    audio_rows: Tensor  # (encoder positions,): the clips' own, in the convolutions' flattened output
    audio_boundaries: Tensor  # (clips + 1,)
    audio_lengths: list[int]
    pooled_rows: Tensor  # (audio tokens, 2): the encoder positions that each token averages
    audio_positions: Tensor  # (audio tokens,)
    input_ids: Tensor  # (tokens,)
    position_ids: Tensor  # (tokens,)
    boundaries: Tensor  # (segments + 1,): each prompt is followed by its continuations
    lengths: list[int]  # of the real segments
    shared_keys: SharedKeys | None  # a continuation sees its prompt, then itself
    key_lengths: list[int]
    families: Families
    target_positions: Tensor  # (targets,), like all that follow
    target_ids: Tensor
    advantages: Tensor
    weights: Tensor
    shares: Tensor  # 1 over the length of the target's continuation
    is_perturbed: bool = False


def pack(families: Sequence[Family], audio_id: int, mel_bins: int) -> Batch:
    """Without families, a blank clip and two tokens: the rank must still make the pass."""
    clips = [(one.prompt.features, one.prompt.frames) for one in families] or [
        (torch.zeros(mel_bins, BLANK_FRAMES), BLANK_FRAMES)
    ]
    longest = max(features.size(1) for features, _ in clips)
    audio_lengths = [math.ceil(frames / 2) for _, frames in clips]
    audio_boundaries = sample_boundaries(audio_lengths)
    pooled = [
        start + n
        for start, (_, frames) in zip(audio_boundaries.tolist(), clips, strict=False)
        for n in range(2 * audio_tokens(frames))
    ]

    ids: list[int] = []
    positions: list[int] = []
    keys: list[range] = []
    lengths, key_lengths, predictors = [], [], []
    for prompt, continuations in families:
        own_prompt, length = range(len(ids), len(ids) + len(prompt.ids)), len(prompt.ids)
        ids, positions, keys = ids + prompt.ids, positions + list(range(length)), [*keys, own_prompt]
        lengths.append(length)
        key_lengths.append(length)
        for continuation in continuations:
            own = range(len(ids), len(ids) + len(continuation.ids) - 1)
            predictors += [own_prompt[-1], *own]
            ids += continuation.ids[:-1]
            positions += range(length, length + len(own))
            if own:
                keys += [own_prompt, own]
                lengths.append(len(own))
                key_lengths.append(length + len(own))

    def of_ints(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long)

    input_ids, targets = of_ints(ids or [0, 0]), [one for family in families for one in family.continuations]
    per_target = torch.tensor([[one.advantage, one.weight, 1 / len(one.ids)] for one in targets for _ in one.ids]).view(
        -1, 3
    )
    key_rows = of_ints([row for rows in keys for row in rows] or [0, 1])
    shared_keys = SharedKeys(key_rows, sample_boundaries(key_lengths or [2]), max(key_lengths, default=2))
    counts = audio_lengths, [family.tokens for family in families] or [2]
    return Batch(
        torch.stack([F.pad(features, (0, longest - features.size(1))) for features, _ in clips]),
        of_ints(
            [clip * math.ceil(longest / 2) + n for clip, length in enumerate(audio_lengths) for n in range(length)]
        ),
        audio_boundaries,
        audio_lengths,
        of_ints(pooled).view(-1, 2),
        (input_ids == audio_id).nonzero()[:, 0][: len(ids)],
        input_ids,
        of_ints(positions or [0, 1]),
        sample_boundaries(lengths or [2]),
        lengths,
        shared_keys if targets or not families else None,
        key_lengths,
        Families(*(torch.repeat_interleave(of_ints(some)) for some in counts)),
        of_ints(predictors),
        of_ints([id_ for one in targets for id_ in one.ids]),
        *(column.clone() for column in per_target.T),
    )


def plan_batches(
    families: Sequence[Family], perturbs: bool, audio_id: int, mel_bins: int, cfg: CommonFlags, world: World
) -> list[Batch]:
    """This rank's passes: as many clean ones, then as many perturbed ones, as any other rank has. A collective.

    A family past the token budget goes in parts. A perturbed continuation has its own noise, so it shares nothing.
    """
    parts: dict[bool, list[Family]] = {False: [], True: []}
    for prompt, continuations in families:
        is_perturbed, first = perturbs and prompt.question.kind == "safety", 0
        for end in range(1, len(continuations) + 1):
            with_next = Family(prompt, continuations[first : end + 1])
            if is_perturbed or end == len(continuations) or with_next.tokens > cfg.micro_batch_tokens:
                parts[is_perturbed].append(Family(prompt, continuations[first:end]))
                first = end
    batches = []
    for is_perturbed, some in parts.items():
        plan = (
            plan_passes([one.tokens for one in some], 1, cfg.micro_batch_tokens, cfg.micro_batch_size) if some else []
        )
        shares = [[some[n] for n in share] for (share,) in plan]
        shares += [[]] * (max(world.gather(len(shares))) - len(shares))
        batches += [pack(share, audio_id, mel_bins)._replace(is_perturbed=is_perturbed) for share in shares]
    return batches
