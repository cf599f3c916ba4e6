"""A model's other components are downloaded and exported. Second copies of its weights are neither."""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import pytest

from common.pretrained.model_folder import INDEX
from tests.anole import helpers as anole
from tests.cases import CASES
from tests.exports.mock_hub import files_of
from tests.ming import helpers as ming
from tests.video_reward import helpers as video

COPIES = [
    *("consolidated.safetensors", "consolidated-00001-of-00002.safetensors", "consolidated.safetensors.index.json"),
    *("consolidated.00.pth", "params.json", "original/consolidated.00.pth", "original/params.json"),
    *("tf_model.h5", "flax_model.msgpack", "rust_model.ot", "model.onnx", "onnx/model.onnx", "small/q4.gguf"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "model.fp16.safetensors"),
    *("model.safetensors.index.fp16.json", "model-00001-of-00009.safetensors"),
    *("adapter_model.safetensors", "adapter_config.json", "optimizer.pt", "scheduler.pt", "rng_state_0.pth"),
    *("checkpoint-500/model.safetensors", "global_step500/mp_rank_00_model_states.pt", "best/model.safetensors"),
]
COMPONENTS = [
    *("spk_dict.pt", "campplus.onnx", "LICENSE", "modeling_own.py", "data[1].txt"),
    *("talker/model.safetensors", "talker/campplus.onnx", "vae/pytorch_model.bin", "scheduler/scheduler_config.json"),
]


def write_files(folder, names, content=b"{}"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def add_clutter(model):
    """Returns the files that must be left out. Two of them cannot be known by their names."""
    write_files(model, [*COPIES, *COMPONENTS])
    shutil.copyfile(model / "config.json", model / "best/config.json")
    write_files(model, ["my-7b.pth"], bytes(sum(path.stat().st_size for path in model.glob("model*.safetensors"))))
    if not (model / "model.safetensors").exists():
        return {*COPIES, "my-7b.pth"}
    (model / INDEX).write_text(json.dumps({"weight_map": {"stale": "model-00001-of-00009.safetensors"}}))
    return {*COPIES, "my-7b.pth", INDEX}


@pytest.mark.parametrize("recipe", CASES)
def test_an_export_has_the_components_and_no_second_copy(recipe, tmp_path):
    job = CASES[recipe](tmp_path)
    copies = add_clutter(job.model)
    job.run(tmp_path / "run", "--train-iters", 1)
    exported = files_of(tmp_path / "run")
    assert exported & {*copies, "best/config.json"} == set()
    assert set(COMPONENTS) <= exported


@pytest.mark.parametrize("is_sharded", [True, False], ids=["shards", "one-file"])
def test_only_the_loaded_weights_and_the_components_are_downloaded(hub, tmp_path, is_sharded):
    model = tmp_path / "model"
    hub.models["some/model"] = shutil.copytree(ming.MODEL, model) if is_sharded else ming.edited_model(model)
    copies = add_clutter(model)
    ming.train(tmp_path / "run", load="some/model", probe=hub.probe())
    # Small settings come first, whatever they describe.
    assert {name for name in hub.downloaded & copies if not name.endswith(".json")} == set()
    assert files_of(model) - copies - {"best/config.json"} <= files_of(tmp_path / "run")
    assert files_of(tmp_path / "run") & copies == set()


@pytest.mark.parametrize("layout", ["meta", "fork"])
def test_anoles_pickled_layouts_are_downloaded(hub, tmp_path, layout):
    hub.models["some/anole"] = model = tmp_path / "model"
    if layout == "meta":
        anole.tool("convert", "--load", anole.HUB, "--vqgan", anole.META / "tokenizer", "--save", model)
        assert (model / "models/7b/consolidated.pth").exists()
    else:
        anole.write_fork(model)
    assert f"{layout} layout" in anole.train(tmp_path / "run", load="some/anole", probe=hub.probe()).output


def test_video_rewards_checkpoint_is_downloaded_without_its_optimizer(hub, tmp_path):
    hub.models["some/reward"] = model = shutil.copytree(video.REFERENCE / "reward", tmp_path / "reward")
    needed = files_of(model)
    write_files(model, ["checkpoint-120/optimizer.pt", "checkpoint-120/global_step120/mp_rank_00_model_states.pt"])
    flags = ("--base-model", video.MODEL, "--prompts", video.short_prompts(tmp_path), "--check")
    video.train(tmp_path / "run", *flags, load="some/reward", probe=hub.probe())
    assert hub.downloaded == needed


def _report_free_space(size):
    shutil.disk_usage = lambda path: SimpleNamespace(free=size)


@pytest.mark.parametrize(("large_file", "fits"), [("talker/model.safetensors", False), ("original/model.pth", True)])
def test_the_disk_must_hold_what_the_export_copies_and_no_more(tmp_path, large_file, fits):
    model, room = shutil.copytree(ming.MODEL, tmp_path / "model"), 20 * 10**6
    write_files(model, [large_file], bytes(room))
    result = ming.train(tmp_path / "run", load=model, probe=partial(_report_free_space, room), check=fits)
    assert fits or "Make room" in result.error


def test_the_disk_must_hold_the_adapter_too(tmp_path):
    ming.train(tmp_path / "a", "--lora-rank", 64)
    adapter = (tmp_path / "a/adapter/adapter_model.safetensors").stat().st_size
    model = sum((ming.MODEL / name).stat().st_size for name in files_of(ming.MODEL))
    probe = partial(_report_free_space, model + 3.5 * adapter)  # a checkpoint is three times the adapter
    assert "Make room" in ming.train(tmp_path / "b", "--lora-rank", 64, probe=probe, check=False).error
