"""Compiles each large kernel once, as a C function, which others then call by its address."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from numba import cfunc, types

from _brillm_pic.compiling import name_by_sources


class Compiled:
    """A function of whole numbers. It is compiled, or read from Numba's cache, when its `code` is first asked for."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.name, self.function = function.__name__, name_by_sources(function)

    @cached_property
    def code(self) -> Any:
        signature = types.void(*[types.int64] * self.function.__code__.co_argcount)
        options: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
        try:
            return cfunc(signature, cache=True, **options)(self.function)
        except RuntimeError:  # no folder can be written to
            return cfunc(signature, **options)(self.function)
