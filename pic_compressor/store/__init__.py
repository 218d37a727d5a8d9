"""Many documents in one folder: their text, an index of their words and meanings, and their segments' memories."""

from .answers.answer import Answer, Quote
from .memory_store import MemoryStore
from .sources import Hit, Retriever, Source

__all__ = ["Answer", "Hit", "MemoryStore", "Quote", "Retriever", "Source"]
