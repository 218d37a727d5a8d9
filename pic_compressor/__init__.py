"""PIC: compress long text into a short memory that a frozen language model reads in its place."""

from pathlib import Path

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.pipelines import PIPELINE_REGISTRY

from . import backends  # noqa: F401  (it registers them)
from .integrations.vllm import prompt_embeds
from .model.configuration_pic import PicCompressorConfig
from .model.memory.memory import Memory
from .model.modeling_pic import PicCompressorModel
from .model.pipeline_pic import TASK, PicQuestionAnsweringPipeline
from .store import MemoryStore
from .tasks.chat import Chat
from .tasks.summaries import summarize

_FOLDER = Path(__file__).parent / "checkpoints"
DEFAULT_CHECKPOINT = str(_FOLDER / "smollm2-135m-kv")
EMBEDDINGS_CHECKPOINT = str(_FOLDER / "smollm2-135m-embeddings")
IMAGE_CHECKPOINT = str(_FOLDER / "smolvlm-256m-kv")
CHECKPOINTS = {  # the kv checkpoints, by their decoders
    "smollm2-135m": DEFAULT_CHECKPOINT,
    "smollm2-360m": str(_FOLDER / "smollm2-360m-kv"),
    "smollm2-1.7b": str(_FOLDER / "smollm2-1.7b-kv"),
    "smolvlm-256m": IMAGE_CHECKPOINT,
}

AutoConfig.register(PicCompressorConfig.model_type, PicCompressorConfig, exist_ok=True)
for _auto_class in (AutoModel, AutoModelForCausalLM):
    _auto_class.register(PicCompressorConfig, PicCompressorModel, exist_ok=True)
PIPELINE_REGISTRY.register_pipeline(TASK, PicQuestionAnsweringPipeline, pt_model=AutoModel)

__all__ = [
    "CHECKPOINTS",
    "DEFAULT_CHECKPOINT",
    "EMBEDDINGS_CHECKPOINT",
    "IMAGE_CHECKPOINT",
    "Chat",
    "Memory",
    "MemoryStore",
    "PicCompressorConfig",
    "PicCompressorModel",
    "prompt_embeds",
    "summarize",
]
