"""PIC: compress long text into a short memory that a frozen language model reads in its place."""

from pathlib import Path

from transformers import AutoConfig, AutoModel
from transformers.pipelines import PIPELINE_REGISTRY

from .chat import Chat
from .configuration_pic import PicCompressorConfig
from .memory import Memory
from .modeling_pic import PicCompressorModel
from .pipeline_pic import TASK, PicQuestionAnsweringPipeline
from .serving import prompt_embeds
from .store import MemoryStore
from .summaries import summarize

DEFAULT_CHECKPOINT = str(Path(__file__).parent / "checkpoints" / "smollm2-135m-kv")
EMBEDDINGS_CHECKPOINT = str(Path(__file__).parent / "checkpoints" / "smollm2-135m-embeddings")

AutoConfig.register(PicCompressorConfig.model_type, PicCompressorConfig)
AutoModel.register(PicCompressorConfig, PicCompressorModel)
PIPELINE_REGISTRY.register_pipeline(TASK, PicQuestionAnsweringPipeline, pt_model=AutoModel)

__all__ = [
    "DEFAULT_CHECKPOINT",
    "EMBEDDINGS_CHECKPOINT",
    "Chat",
    "Memory",
    "MemoryStore",
    "PicCompressorConfig",
    "PicCompressorModel",
    "prompt_embeds",
    "summarize",
]
