"""Finds the tables in a text, and the rows of them that a question names. No model takes part."""

from .lookup import Lookup, forget, look_up
from .notations import find_tables
from .table import Row, Table

__all__ = ["Lookup", "Row", "Table", "find_tables", "forget", "look_up"]
