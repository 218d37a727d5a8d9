"""Many documents in one folder: their text, an index of their words and meanings, and their segments' memories."""

from .memory_store import Answer, MemoryStore
from .search import Hit, Retriever, Source

__all__ = ["Answer", "Hit", "MemoryStore", "Retriever", "Source"]
