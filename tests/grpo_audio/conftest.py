from functools import cache

import pytest
import torch

from common.command_line import parse_flags
from common.distributed.world import World
from recipes.grpo_audio.prompts import PromptMaker
from recipes.grpo_audio.steps import Epoch, open_data
from tests.grpo_audio.helpers import MODEL
from tests.grpo_audio.stock_models import write_model, write_sound
from train_grpo_audio import Config


class Alone(World):
    """One process without a process group, so that rows can be read in the test's own process."""

    def gather(self, value):
        return [value]

    def barrier(self):
        pass


@pytest.fixture(scope="session")
def maker():
    return PromptMaker(MODEL, "plain")


@pytest.fixture
def opened(maker, tmp_path):
    """Gives the epoch and the validation rows that the script would have with some flags."""

    def open_with(*flags):
        flags = ("--load", MODEL, "--save", tmp_path / "run", "--global-batch-size", 2, *flags)
        cfg = parse_flags(Config, args=[*map(str, flags), "--num-workers", "0"])
        train_data, val_data = open_data(cfg, maker, Alone(0, 1, 0, 1, torch.device("cpu"), None, None))
        return Epoch(train_data, cfg), val_data

    return open_with


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """Gives the folder of a tiny model of some `model_type`."""

    @cache
    def folder(kind):
        return MODEL if kind == "qwen2_audio" else write_model(kind, tmp_path_factory.mktemp(kind))

    return folder


@pytest.fixture(scope="session")
def sound_of(tmp_path_factory):
    """Gives the path of a sound of so many seconds."""
    folder = tmp_path_factory.mktemp("sounds")
    return cache(lambda seconds: write_sound(folder / f"{seconds}.wav", seconds))
