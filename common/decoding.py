"""Token-by-token decoding over a cache of fixed size: one CUDA graph a token on CUDA, eager elsewhere."""

import warnings
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STEPS_BETWEEN_LOOKS = 16  # looking for stop tokens makes the host wait for the device


class KeyValueCache:
    """Keys and values of several sequences, which the attention function fills and reads."""

    def __init__(self, prompt_lengths: Sequence[int], new_tokens: int, device: torch.device) -> None:
        self.new_tokens, self.has_prompts = new_tokens, False
        self.lengths = torch.tensor(prompt_lengths, device=device)  # (sequences,): the next token's position
        self._rows = torch.arange(len(prompt_lengths), device=device)
        self._slots = torch.arange(max(prompt_lengths) + new_tokens, device=device)
        self._is_prompt = self._slots < self.lengths[:, None]  # (sequences, slots)
        self._layers: dict[nn.Module, list[Tensor]] = {}  # keys and values, each (sequences, heads, slots, size)
        # A graph replays the same shapes, so it attends over every slot. Eager steps skip the empty ones.
        self.slots_in_use = len(self._slots) if uses_graphs(device) else max(prompt_lengths) + 1

    def store_prompts(self, layer: nn.Module, key: Tensor, value: Tensor) -> None:
        """From a packed row (1, heads, tokens, size)."""
        self._layers[layer] = [
            x.new_zeros(len(self._rows), x.size(1), len(self._slots), x.size(3)) for x in (key, value)
        ]
        for stored, x in zip(self._layers[layer], (key, value), strict=True):
            stored.transpose(1, 2)[self._is_prompt] = x[0].transpose(0, 1)

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """(1, sequences, heads, size), from one new token for each sequence: (1, heads, sequences, size)."""
        for stored, x in zip(self._layers[layer], (key, value), strict=True):
            new = x.permute(2, 1, 0, 3)
            stored.scatter_(2, self.lengths.view(-1, 1, 1, 1).expand_as(new), new)
        keys, values = (stored[:, :, : self.slots_in_use] for stored in self._layers[layer])
        age = self.lengths[:, None] - self._slots[: self.slots_in_use]
        is_visible = (age >= 0) & (age < window) if window else age >= 0
        # The query heads that share a key head stand where a prompt's tokens would.
        grouped = query[0].transpose(0, 1).unflatten(1, (key.size(1), -1))
        attended = F.scaled_dot_product_attention(grouped, keys, values, is_visible[:, None, None], scale=scale)
        return attended.flatten(1, 2)[None]

    def advance(self) -> None:
        self.lengths += 1
        self.slots_in_use = min(self.slots_in_use + 1, len(self._slots))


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


def nucleus(logits: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor]:
    """The likeliest tokens that together reach `top_p`: their probabilities, highest first, and their ids."""
    probabilities, ids = (logits.float() / temperature).softmax(-1).sort(descending=True, stable=True)
    probabilities = probabilities * (probabilities.cumsum(-1) - probabilities <= top_p)
    return probabilities / probabilities.sum(-1, keepdim=True), ids


def sample(logits: Tensor, uniforms: Tensor, temperature: float, top_p: float) -> Tensor:
    """(sequences,). The caller draws `uniforms` (sequences, 1), so a result need not depend on the batch.

    Temperature 0 takes the likeliest token.
    """
    if temperature == 0:
        return logits.argmax(-1)
    probabilities, ids = nucleus(logits, temperature, top_p)
    rank = ((probabilities.cumsum(-1) <= uniforms) & (probabilities > 0)).sum(-1, keepdim=True)
    last = (probabilities > 0).sum(-1, keepdim=True) - 1  # rounding may leave the total just short of 1
    # A model that has diverged gives NaN, and an index of -1 would end a job on CUDA.
    return ids.gather(-1, torch.minimum(rank, last).clamp(min=0))[:, 0]
