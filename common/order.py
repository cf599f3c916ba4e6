"""Which samples each step takes. This depends on the seed and the step, never on the layout."""

import math

import numpy as np

from common.flags import CommonFlags


class SampleOrder:
    """An epoch takes every sample once, in an order of its own. Its last step may be short."""

    def __init__(self, samples: int, batch_size: int, seed: int, shuffle: bool) -> None:
        self.samples, self.batch_size, self.seed, self.shuffle = samples, batch_size, seed, shuffle
        self.steps_per_epoch = math.ceil(samples / batch_size)
        self._epoch, self._permutation = -1, np.arange(samples)

    def of_step(self, step: int) -> list[int]:
        """The samples of a step; steps count from 1."""
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        if self.shuffle and epoch != self._epoch:
            # NumPy promises that RandomState, unlike Generator, gives the same stream in every release.
            generator = np.random.RandomState([self.seed % 2**32, self.seed >> 32, epoch])
            self._epoch, self._permutation = epoch, generator.permutation(self.samples)
        return self._permutation[batch * self.batch_size : (batch + 1) * self.batch_size].tolist()


def count_steps(cfg: CommonFlags, order: SampleOrder) -> int:
    if cfg.train_iters is not None:
        return cfg.train_iters
    return max(1, math.ceil(round((cfg.epochs or 1) * order.steps_per_epoch, 6)))
