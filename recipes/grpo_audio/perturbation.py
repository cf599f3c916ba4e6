"""The noise of noise-robust training: for each example, the direction in which its loss rises fastest."""

from collections.abc import Callable

import torch
from torch import Tensor

from recipes.grpo_audio.batch import Batch
from recipes.grpo_audio.flags import AudioFlags
from recipes.grpo_audio.model import AudioLM

NORM_FLOOR = 1e-7


def worst_noise(
    model: AudioLM, batch: Batch, losses_under: Callable[[list[Tensor]], tuple[Tensor, ...]], cfg: AudioFlags
) -> list[Tensor]:
    """(positions, width) for each block's attention output. An example's norm, over all of them, is at most --rho.

    `losses_under` gives each target's loss first. Each family is one example. No weight gets a gradient here.
    """
    audio, text = model.sizes.audio_config, model.sizes.text_config
    sites = [(batch.families.in_encoder, audio.d_model)] * audio.encoder_layers
    sites += [(batch.families.in_decoder, text.hidden_size)] * text.num_hidden_layers

    def norms(tensors: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
        """(examples,)"""
        squares = torch.zeros(len(batch.features), device=batch.features.device)
        for (examples, _), tensor in zip(sites, tensors, strict=True):
            squares.index_add_(0, examples, tensor.square().sum(-1))
        return squares.sqrt()

    def scaled(tensors: list[Tensor] | tuple[Tensor, ...], factors: Tensor) -> list[Tensor]:
        return [tensor * factors[examples, None] for (examples, _), tensor in zip(sites, tensors, strict=True)]

    noise = [torch.zeros(len(examples), width, device=examples.device) for examples, width in sites]
    for length in [cfg.rho, *[cfg.noise_lr] * (cfg.noise_steps - 1)]:
        leaves = [one.requires_grad_() for one in noise]
        gradients = torch.autograd.grad((losses_under(leaves)[0] * batch.shares).sum(), leaves)
        steps = scaled(gradients, length / (norms(gradients) + NORM_FLOOR))
        noise = [step.add_(one.detach()) for step, one in zip(steps, noise, strict=True)]
        noise = scaled(noise, cfg.rho / norms(noise).clamp(min=cfg.rho))
    return noise
