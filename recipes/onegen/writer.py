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
from recipes.shared.context_length import context_length, too_long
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
    """One text that is being generated. `write` updates it in place."""

    prompt: list[int]
    budget: int  # tokens that the model may still write
    seed: int = 0
    ids: list[int] = field(default_factory=list)  # all that follows the prompt
    own_ids: list[int] = field(default_factory=list)  # only what the model wrote, without inserted text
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
    context = context_length(trained.model.sizes)
    for draft in drafts:
        if len(draft.prompt) >= context:
            raise too_long("a prompt takes", len(draft.prompt), context)
        draft.budget = min(draft.budget, context - len(draft.prompt))
    model, device = trained.model, trained.device
    active = list(range(len(drafts)))  # for each row of the cache, the number of its draft
    prompt_rows = [unsupervised_row(draft.prompt, markers=[]) for draft in drafts]
    prompts = to_device(pack(prompt_rows, slots=[]), device)
    cache = KeyValueCache(prompts.lengths, STRETCH, device)
    boundaries = prompts.boundaries
    hidden = model.hidden(prompts.input_ids, prompts.position_ids, boundaries, max(prompts.lengths), cache)
    hidden = hidden[boundaries[1:] - 1]  # (drafts, width), at each one's last token

    def next_logits(ids: Tensor) -> Tensor:
        return model.logits(model.hidden(ids, cache.lengths, boundaries, 1, cache))

    def feed(texts: list[list[int]]) -> Tensor:
        """Adds a text to each row of the cache, and returns the states at their last tokens: (rows, width).

        Shorter texts are padded, into cache positions that are not read. An empty text keeps its row's state.
        """
        longest = max(map(len, texts))
        counts = torch.tensor([len(text) for text in texts], device=device)
        ids = torch.tensor([text + [0] * (longest - len(text)) for text in texts], device=device)  # (rows, longest)
        cache.make_room(longest)
        positions = cache.lengths[:, None] + torch.arange(longest, device=device)
        states = model.hidden(ids.flatten(), positions.flatten(), boundaries, longest, cache).view(*ids.shape, -1)
        cache.lengths += counts
        return torch.where(counts[:, None] > 0, states[range(len(texts)), counts - 1], hidden)

    while active:
        active_drafts = [drafts[number] for number in active]
        cache.make_room(min(STRETCH, max(draft.budget for draft in active_drafts)))
        starts = cache.lengths.clone()
        pick = _picker(active_drafts, sampling, device)
        written = decode(model.logits(hidden), next_logits, pick, cache, [*stop_ids, *pause_ids])
        written = [ids[: draft.budget] for draft, ids in zip(active_drafts, written, strict=True)]
        # Decoding ran on past each pause, and kept no states. Step back to just before the last token.
        cache.lengths = starts + torch.tensor([len(ids) - 1 for ids in written], device=device)
        hidden = feed([ids[-1:] for ids in written])
        vectors = F.normalize(hidden.float(), dim=-1, eps=1e-8)

        inserted = []
        for number, ids, vector in zip(active, written, vectors, strict=True):
            draft = drafts[number]
            draft.ids += ids
            draft.own_ids += ids
            draft.budget -= len(ids)
            draft.is_done = ids[-1] in stop_ids
            length_before_pause = len(draft.ids)
            if on_pause and ids[-1] in pause_ids:
                on_pause(number, draft, vector)
            if draft.budget <= 0:
                draft.is_done = True
            inserted.append(draft.ids[length_before_pause:])

        unfinished = [row for row, draft in enumerate(active_drafts) if not draft.is_done]
        if unfinished and len(unfinished) < len(active):
            cache = cache.select(unfinished)
        active = [active[row] for row in unfinished]
        inserted = [inserted[row] for row in unfinished]
        hidden = hidden[unfinished]
        if any(inserted):
            hidden = feed(inserted)


def _picker(drafts: list[Draft], sampling: Sampling, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """The function that picks each draft's next token. Each draft has its own stream of random numbers."""
    draws = [RandomState([draft.seed, len(draft.own_ids)]).random_sample(STRETCH).tolist() for draft in drafts]
    uniforms = torch.tensor(draws, device=device)  # (drafts, STRETCH)

    def pick(logits: Tensor, step: Tensor) -> Tensor:
        return sample(logits, uniforms.index_select(1, step), sampling.temperature, sampling.top_p, sampling.top_k)

    return pick
