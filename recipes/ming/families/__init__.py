"""The models that --load takes. A family is a root module and a chat format."""

from pathlib import Path

from common.distributed.sharding import parameters_on_meta
from common.errors import UserError
from common.files import digest, file_fingerprint
from common.pretrained.model_folder import ModelFolder, processor_files
from recipes.ming.chat import ChatFormat
from recipes.ming.model import VisionLanguageModel

QWEN_TYPES = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
MODEL_TYPES = ("bailingmm", *QWEN_TYPES, "smolvlm")


def build_model(source: ModelFolder, processor: Path) -> tuple[VisionLanguageModel, ChatFormat]:
    """The model has no weights yet. A family is imported only when needed, since each takes seconds."""
    model_type = source.config.get("model_type")
    with parameters_on_meta():
        if model_type == "bailingmm":
            from recipes.ming.families.ming import Ming
            from recipes.ming.families.ming_chat import MingChat
            from recipes.ming.families.ming_config import read_config

            config = read_config(source)
            return Ming(config), MingChat(processor, config)
        if model_type in QWEN_TYPES:
            from recipes.ming.families.qwen import Qwen, QwenChat

            qwen = Qwen(source)
            return qwen, QwenChat(processor, qwen.stock_config)
        if model_type == "smolvlm":
            from recipes.ming.families.smolvlm import SmolVLM, SmolVLMChat

            smolvlm = SmolVLM(source)
            return smolvlm, SmolVLMChat(processor, smolvlm.stock_config)
    raise UserError(
        f"{source.path} holds a model of type {model_type!r}, which this recipe does not support. "
        f"It takes: {', '.join(MODEL_TYPES)}."
    )


def processor_fingerprint(folder: Path) -> str:
    return digest({path.name: file_fingerprint(path) for path in processor_files(folder)})
