"""A server for OpenAI's and Anthropic's APIs, which needs the `serve` extra."""

from .app import create_app
from .running import serve
from .settings import Settings

__all__ = ["Settings", "create_app", "serve"]
