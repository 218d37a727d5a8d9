"""Lets values pass between the installed package and its copies that transformers loads as remote code."""

from abc import ABC
from typing import Any


class Portable(ABC):  # noqa: B024
    """Each copy of the code defines its classes anew. One with the same name and fields counts as the same."""

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        def outline(kind: type) -> tuple[str, list[str]]:
            return kind.__name__, list(getattr(kind, "__dataclass_fields__", ()))

        return outline(cls) in map(outline, other.__mro__) or NotImplemented
