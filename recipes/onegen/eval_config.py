"""The original's evaluation config."""

from dataclasses import dataclass
from pathlib import Path

import torch

from common.distributed.world import World, pick_device
from common.errors import UserError
from common.pretrained.hub import find_folder, find_folder_once
from recipes.onegen.rows import split_template
from recipes.onegen.source import Source
from recipes.onegen.templators import NAMES
from recipes.onegen.trained import TrainedModel
from recipes.onegen.writer import GREEDY, Sampling
from recipes.shared.settings import Settings

ADAPTERS = {"RAGEvaluator": "MultiHopQAAdapter", "EntityLinkingEvaluator": "EntityLinkingAdapter"}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}


@dataclass
class Prompting:
    """What a task needs to know of the model. Templates are split at their slot."""

    input_template: tuple[str, str]
    stop_ids: set[int]
    marker_ids: set[int]
    max_new_tokens: int
    sampling: Sampling = GREEDY
    first_ids: tuple[int, ...] = ()  # BOS, where the config adds it
    last_ids: tuple[int, ...] = ()

    def encode(self, trained: TrainedModel, parts: list[str]) -> list[int]:
        if not (ids := [*self.first_ids, *trained.vocabulary.fill(parts), *self.last_ids]):
            raise UserError("the prompt is empty.")
        return ids

    def prompt(self, trained: TrainedModel, text: str) -> list[int]:
        return self.encode(trained, [self.input_template[0], text, self.input_template[1]])


class EvalConfig:
    """`load` replaces the config's model and tokenizer. With a `world`, making one is a collective."""

    def __init__(self, path: Path, load: str | None = None, world: World | None = None) -> None:
        self.file = file = Settings.read(path)
        evaluator = file.section("evaluator").choice("evaluator_class", ADAPTERS)
        file.section("adapter").choice("adapter_class", [ADAPTERS[evaluator]])
        self.is_linking = evaluator == "EntityLinkingEvaluator"
        if file.get("retriever", dict, None):
            file.refuse("retriever", "must be null. The model does its own retrieving.")
        generator, inference, other, files = map(file.section, ("generator", "inference", "other", "file"))
        test, self.db = files.section("test"), files.section("db", is_required=False)
        self.test_path, self.output = test.file("file_path", None), file.file("output_file_path", None)
        self.db_path, self.db_templator = self.db.file("file_path", None), self.db.choice("templator", NAMES, None)
        self.index_path = cache = self.db.file("cache_file_path", None)
        if cache and cache.suffix != ".safetensors":  # the original's pickle is never read or replaced
            self.index_path = cache.with_name(f"{cache.name}.safetensors")

        self.max_retrievals = _count(inference, "max_retrieval_cnt", 5, least=0)
        self.skipped_markers = _count(inference, "skip_repr_token_cnt", 0, least=0)
        self.connector = inference.get("sentence_connector", str, "")
        self.embed_template = split_template(other.get("embed_template", str, "{input}"), other.name("embed_template"))
        concatenate = generator.get("concatenate_template", str, "{history}{document}")
        if not concatenate.startswith("{history}"):
            generator.refuse("concatenate_template", "must start with {history}, since the cache holds it.")
        name = generator.name("concatenate_template")
        self.document_template = split_template(concatenate.removeprefix("{history}"), name, "document")
        rules = other.get("rules", list, [])
        if not all(
            isinstance(rule, list) and [type(one) for one in rule] == [str, str] and all(rule) for rule in rules
        ):
            other.refuse("rules", "must be a list of [text, token] pairs.")

        inference.ignore("use_faiss", "embed_batch_size")
        generator.ignore("padding_side", "padding_token")
        test.ignore("templator")
        self.trained = _open_model(generator, load, world)
        vocabulary = self.trained.vocabulary

        def ids_of(key: str) -> set[int]:
            return {vocabulary.id_of(token, generator.name(key)) for token in generator.texts(key, [])}

        ids_of("special_token_list")  # a token that the model was not trained with would have no rows
        self.markers = generator.texts("repr_token_list")
        self.rules = {text: vocabulary.id_of(token, other.name("rules")) for text, token in rules}
        if ids_of("repr_token_list") & set(self.rules.values()):
            other.refuse("rules", "must not force a marker, which would then have no link.")
        self.prompting = Prompting(
            split_template(other.get("input_template", str), other.name("input_template")),
            ids_of("stop_token_list") or set(vocabulary.stop_ids),
            ids_of("repr_token_list"),
            _count(inference, "max_new_tokens", 2048, least=1),
            _sampling(inference.section("generation_config", is_required=False)),
            (vocabulary.bos,) * (generator.get("add_bos_token", bool, False) and vocabulary.bos is not None),
            (vocabulary.eos,) * (generator.get("add_eos_token", bool, False) and vocabulary.eos is not None),
        )
        file.refuse_unknown_keys()


def _count(section: Settings, key: str, default: int, least: int) -> int:
    if (count := section.get(key, int, default)) < least:
        section.refuse(key, f"must be at least {least}, not {count}.")
    return count


def _open_model(generator: Settings, load: str | None, world: World | None) -> TrainedModel:
    def folder_of(key: str) -> Path:
        name, origin = generator.get(key, str, None) or generator.get("model_path", str), generator.name(key)
        name, origin = (load, "--load") if load else (name, origin)
        return find_folder_once(name, world, origin) if world else find_folder(name, origin)

    source = Source(
        folder_of("model_path"), folder_of("tokenizer_path"), {}, generator.get("add_prefix_space", bool, False)
    )
    source.require_class(generator.get("model_class", str, None), generator.name("model_class"))
    dtype = DTYPES[generator.choice("torch_dtype", DTYPES, "fp32")]
    return TrainedModel(source, world.device if world else pick_device(), dtype)


def _sampling(settings: Settings) -> Sampling:
    if settings.get("num_beams", int, 1) != 1:
        settings.refuse("num_beams", "must be 1. There is no beam search.")
    settings.ignore("output_hidden_states", "return_dict_in_generate", "use_cache")
    temperature, top_p = settings.get("temperature", float, 1.0), settings.get("top_p", float, 1.0)
    if not (temperature >= 0 and 0 < top_p <= 1):
        settings.refuse("temperature", "must be at least 0, and top_p above 0 and at most 1.")
    sampling = Sampling(temperature, top_p, _count(settings, "top_k", 50, least=0))  # transformers' default
    return sampling if settings.get("do_sample", bool, False) else GREEDY
