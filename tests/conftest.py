import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def own_scan_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets"))


@pytest.fixture(scope="session")
def stock_model(tmp_path_factory):
    """Gives the folder of a tiny random transformers model, by family."""
    from tests.ming.stock_models import write_stock_model

    folders = {}

    def folder_of(family):
        if family not in folders:
            folders[family] = write_stock_model(family, tmp_path_factory.mktemp(family))
        return folders[family]

    return folder_of
