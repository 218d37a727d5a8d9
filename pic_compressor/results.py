"""`table(result)`: an evaluation's result in Markdown, as model cards show it."""

from .model.hub.card_tables import table

__all__ = ["table"]
