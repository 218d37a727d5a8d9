"""Lets values pass between the installed package and its copies that transformers loads as remote code."""

from abc import ABC
from typing import Any


class Portable(ABC):  # noqa: B024
    """Each copy of the code defines its classes anew. One with the same name and fields counts as the same."""

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        fields, other_fields = (list(getattr(kind, "__dataclass_fields__", ())) for kind in (cls, other))
        return (cls.__name__ == other.__name__ and fields == other_fields) or NotImplemented
