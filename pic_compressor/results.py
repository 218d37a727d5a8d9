"""`table(result)`: an evaluation's result in Markdown, as model cards show it."""

from .model.results import table

__all__ = ["table"]
