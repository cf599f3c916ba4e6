"""Generation that pauses at chosen tokens, takes text in, and goes on from the same cache."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from numpy.random import RandomState
from torch import Tensor

from common.data.loader import to_device
from recipes.onegen.batch import pack
from recipes.onegen.rows import unsupervised_row
from recipes.onegen.trained import TrainedModel
from recipes.shared.decoding import KeyValueCache, decode, sample

STRETCH = 128  # the cache grows by so many tokens at a time, since most texts end long before their limit


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0: the likeliest token
    top_p: float = 1.0
    top_k: int = 0


GREEDY = Sampling()


@dataclass
class Draft:
    prompt: list[int]
    budget: int  # tokens that the model may still write
    seed: int = 0
    ids: list[int] = field(default_factory=list)  # all that follows the prompt
    own_ids: list[int] = field(default_factory=list)  # without what was put in
    is_done: bool = False


# Given a draft's number, the draft, and the unit vector at its last token. It may add to `ids`, or end the draft.
OnPause = Callable[[int, Draft, Tensor], None]


@torch.no_grad()
def write(
    trained: TrainedModel,
    drafts: Sequence[Draft],
    stop_ids: Collection[int],
    pause_ids: Collection[int] = (),
    on_pause: OnPause | None = None,
    sampling: Sampling = GREEDY,
) -> None:
    """Continue the drafts side by side. No token is computed twice, and no draft's text depends on another's."""
    model, device, active = trained.model, trained.device, list(range(len(drafts)))
    prompts = to_device(pack([unsupervised_row(draft.prompt, []) for draft in drafts], []), device)
    cache, boundaries = KeyValueCache(prompts.lengths, STRETCH, device), prompts.boundaries
    hidden = model.hidden(prompts.input_ids, prompts.position_ids, boundaries, max(prompts.lengths), cache)
    hidden = hidden[boundaries[1:] - 1]  # (drafts, width), at each one's last token

    def next_logits(ids: Tensor) -> Tensor:
        return model.logits(model.hidden(ids, cache.lengths, boundaries, 1, cache))

    def feed(texts: list[list[int]]) -> Tensor:
        """The state after each text. Shorter ones are padded, into slots that are not read."""
        longest, counts = max(map(len, texts)), torch.tensor([len(ids) for ids in texts], device=device)
        ids = torch.tensor([ids + [0] * (longest - len(ids)) for ids in texts], device=device)
        cache.make_room(longest)
        positions = cache.lengths[:, None] + torch.arange(longest, device=device)
        states = model.hidden(ids.flatten(), positions.flatten(), boundaries, longest, cache).view(*ids.shape, -1)
        cache.lengths += counts
        return torch.where(counts[:, None] > 0, states[range(len(texts)), counts - 1], hidden)

    while active:
        cache.make_room(min(STRETCH, max(drafts[n].budget for n in active)))
        starts, pick = cache.lengths.clone(), _picker([drafts[n] for n in active], sampling, device)
        written = decode(model.logits(hidden), next_logits, pick, cache, [*stop_ids, *pause_ids])
        written = [ids[: drafts[n].budget] for n, ids in zip(active, written, strict=True)]
        # Decoding ran on past each pause, and kept no states. Step back to just before the last token.
        cache.lengths = starts + torch.tensor([len(ids) - 1 for ids in written], device=device)
        hidden, inserted = feed([ids[-1:] for ids in written]), []
        for n, ids, vector in zip(active, written, F.normalize(hidden.float(), dim=-1, eps=1e-8), strict=True):
            draft = drafts[n]
            draft.ids += ids
            draft.own_ids += ids
            draft.budget, draft.is_done, known = draft.budget - len(ids), ids[-1] in stop_ids, len(draft.ids)
            if on_pause and ids[-1] in pause_ids:
                on_pause(n, draft, vector)
            draft.is_done |= draft.budget <= 0
            inserted.append(draft.ids[known:])
        going = [row for row, n in enumerate(active) if not drafts[n].is_done]
        if going and len(going) < len(active):
            cache = cache.select(going)
        active, hidden, inserted = [active[row] for row in going], hidden[going], [inserted[row] for row in going]
        if any(inserted):
            hidden = feed(inserted)


def _picker(drafts: list[Draft], sampling: Sampling, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    draws = [RandomState([draft.seed, len(draft.own_ids)]).random_sample(STRETCH).tolist() for draft in drafts]
    uniforms = torch.tensor(draws, device=device)
    options = (sampling.temperature, sampling.top_p, sampling.top_k)
    return lambda logits, step: sample(logits, uniforms.index_select(1, step), *options)
