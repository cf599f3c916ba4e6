"""Token-by-token decoding over a cache of fixed size: one CUDA graph a token on CUDA, eager elsewhere."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STEPS_BETWEEN_LOOKS = 16  # looking for stop tokens makes the host wait for the device
MASK_ALIGNMENT = 16  # or CUDA's attention would pad a copy of the mask in every layer


class KeyValueCache:
    """Keys and values of several sequences, which the attention function fills and reads.

    Slots from a sequence's length on are never read, so lowering `lengths` takes tokens back.
    """

    def __init__(self, prompt_lengths: Sequence[int], new_tokens: int, device: torch.device) -> None:
        self.has_prompts, self.ways = False, 1
        self.lengths = torch.tensor(prompt_lengths, device=device)  # (sequences,): the next token's position
        self._slots = torch.arange(0, device=device)
        self._layers: dict[nn.Module, list[Tensor]] = {}  # keys and values, each (rows, heads, slots, size)
        self._places: dict[int | None, tuple[Tensor, Tensor]] = {}  # of the pass under way, by window
        self.make_room(new_tokens)
        self._prompt_lengths = self.lengths[:, None].clone()  # (rows, 1)

    def make_room(self, new_tokens: int) -> None:
        """For so many more tokens in each sequence. Call it between calls of `decode`, not inside one."""
        self.new_tokens, self._longest = new_tokens, int(self.lengths.max())
        if (needed := self._longest + new_tokens * self.ways) > len(self._slots):
            self._slots = torch.arange(needed + -needed % MASK_ALIGNMENT, device=self.lengths.device)
            for stored in self._layers.values():
                stored[:] = [F.pad(x, (0, 0, 0, len(self._slots) - x.size(2))) for x in stored]
        # A graph replays the same shapes, so it attends over every slot. Eager steps skip the empty ones.
        self._spare_slots = len(self._slots) if uses_graphs(self.lengths.device) else 0

    def select(self, sequences: Sequence[int]) -> Self:
        """A copy with these sequences only."""
        rows, part = torch.tensor(sequences, device=self.lengths.device), copy.copy(self)
        part.lengths = self.lengths[rows]
        part._layers = {layer: [x[rows] for x in stored] for layer, stored in self._layers.items()}
        return part

    def branch(self, ways: int, new_tokens: int) -> Self:
        """Go on from each prompt in several ways, a token at a time. They take turns in the slots after it,
        so its keys are stored once, and read once a step. The storage stays this cache's."""
        branched = copy.copy(self)
        branched.ways, branched.lengths = ways, self.lengths.repeat_interleave(ways)
        branched.make_room(new_tokens)
        return branched

    def store_prompts(self, layer: nn.Module, key: Tensor, value: Tensor) -> None:
        """From a packed row (1, heads, tokens, size)."""
        self._layers[layer] = [
            x.new_zeros(len(self.lengths), x.size(1), len(self._slots), x.size(3)) for x in (key, value)
        ]
        for stored, x in zip(self._layers[layer], (key, value), strict=True):
            stored.transpose(1, 2)[self._slots < self._prompt_lengths] = x[0].transpose(0, 1)

    @torch.compiler.disable  # its storage differs from layer to layer, so each would be compiled apart
    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """(1, tokens, heads, size), from equally many new tokens for each sequence: (1, heads, tokens, size)."""
        rows = len(self.lengths) // self.ways
        query, key, value = (x[0].unflatten(1, (rows, -1)).transpose(0, 1) for x in (query, key, value))
        if layer is next(iter(self._layers)):
            self._places = {}
        if window not in self._places:
            slots, is_visible = self._place(query.size(2), window)
            mask = query.new_zeros(()).where(is_visible, -torch.inf)
            self._places[window] = slots, mask.repeat(1, query.size(1) // key.size(1), 1)[:, None]
        slots, mask = self._places[window]
        for stored, x in zip(self._layers[layer], (key, value), strict=True):
            stored.scatter_(2, slots[:, None, :, None].expand_as(x), x)
        keys, values = (stored[:, :, : mask.size(-1)] for stored in self._layers[layer])
        # The query heads that share a key head stand where a prompt's tokens would.
        grouped = query.reshape(rows, key.size(1), -1, query.size(-1))
        attended = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        return attended.reshape(query.shape).transpose(1, 2).flatten(0, 1)[None]

    def advance(self) -> None:
        self.lengths += 1
        self._longest += self.ways

    def _place(self, new: int, window: int | None) -> tuple[Tensor, Tensor]:
        """The slots of each row's new tokens (rows, new), and which slots each one sees (rows, new, slots)."""
        in_use, turns = self._slots[: self._longest + new + self._spare_slots], self._slots[:new]
        if self.ways == 1:
            slots = self.lengths[:, None] + turns
            age = slots[..., None] - in_use
        else:
            start, positions = self._prompt_lengths, self.lengths.view(-1, self.ways)
            slots, after = start + (positions - start) * self.ways + turns, in_use - start
            age = positions[..., None] - torch.where(after < 0, in_use, start + after // self.ways)[:, None]
            age = age.where((after < 0)[:, None] | (after[:, None] % self.ways == turns[:, None]), -1)
        return slots, (age >= 0) & (age < window) if window else age >= 0


@torch.no_grad()
def decode(
    logits: Tensor,
    next_logits: Callable[[Tensor], Tensor],
    pick: Callable[[Tensor, Tensor], Tensor],
    cache: KeyValueCache,
    stop_ids: Sequence[int] = (),
) -> list[list[int]]:
    """Each sequence's new ids, through its first stop id, after the pass that put the prompts in `cache`.

    logits: (sequences, vocabulary), of each prompt's last token.
    next_logits: from ids (sequences,), at positions `cache.lengths`, to the logits that follow.
    pick: from logits and the step (1,) to ids (sequences,).
    Both are captured, so they must keep their state in tensors and change it in place. The graph
    lives for this call only, so it cannot read weights that have since moved.
    """
    cache.has_prompts, logits, device = True, logits.clone(), logits.device
    ids = torch.full((len(logits), cache.new_tokens), -1, device=device)
    step, stops = (
        torch.zeros(1, dtype=torch.long, device=device),
        torch.tensor(stop_ids, dtype=torch.long, device=device),
    )

    def one_token() -> None:
        picked = pick(logits, step)
        ids.index_copy_(1, step, picked[:, None])
        logits.copy_(next_logits(picked))
        cache.advance()
        step.add_(1)

    again, first = (run_and_capture(one_token), 1) if uses_graphs(device) else (one_token, 0)
    for done in range(first, cache.new_tokens):
        if (
            stop_ids
            and (device.type == "cpu" or done % STEPS_BETWEEN_LOOKS == 0)
            and torch.isin(ids, stops).any(1).all()
        ):
            break
        again()
    rows = ids.tolist()
    return [row[: next((n for n, id_ in enumerate(row, 1) if id_ in stop_ids), len(row))] for row in rows]


def uses_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def run_and_capture(work: Callable[[], None]) -> Callable[[], None]:
    """Do the work once, and return a way to do it again: a CUDA graph, unless it waits for the device."""
    stream, earlier_mode = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()  # also the warm-up, which capture needs on the stream that it will use
        finally:
            torch.cuda.set_sync_debug_mode(earlier_mode)
    torch.cuda.current_stream().wait_stream(stream)
    if any("called a synchronizing" in str(warning.message) for warning in caught):  # experts in a loop, for one
        return work
    graph = torch.cuda.CUDAGraph()
    # thread_local: a training job's loader and checkpoint threads go on using the device meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        work()
    return graph.replay


def nucleus(logits: Tensor, temperature: float, top_p: float, top_k: int = 0) -> tuple[Tensor, Tensor]:
    """The likeliest of the first `top_k` tokens (0: all) that reach `top_p`: probabilities, highest first, and ids."""
    logits, ids = logits.topk(top_k) if 0 < top_k < logits.size(-1) else logits.sort(descending=True, stable=True)
    probabilities = (logits.float() / temperature).softmax(-1)
    probabilities = probabilities * (probabilities.cumsum(-1) - probabilities <= top_p)
    return probabilities / probabilities.sum(-1, keepdim=True), ids


def sample(logits: Tensor, uniforms: Tensor, temperature: float, top_p: float, top_k: int = 0) -> Tensor:
    """(sequences,). The caller draws `uniforms` (sequences, 1), so a result need not depend on the batch.

    Temperature 0 takes the likeliest token.
    """
    if temperature == 0:
        return logits.argmax(-1)
    probabilities, ids = nucleus(logits, temperature, top_p, top_k)
    rank = ((probabilities.cumsum(-1) <= uniforms) & (probabilities > 0)).sum(-1, keepdim=True)
    last = (probabilities > 0).sum(-1, keepdim=True) - 1  # rounding may leave the total just short of 1
    # A model that has diverged gives NaN, and an index of -1 would end a job on CUDA.
    return ids.gather(-1, torch.minimum(rank, last).clamp(min=0))[:, 0]
