"""Many documents in one folder: their text, an index of their words, and their segments' memories."""

from .memory_store import Answer, MemoryStore, Source

__all__ = ["Answer", "MemoryStore", "Source"]
