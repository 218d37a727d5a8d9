"""Numba's `njit`, with a cache that notices a change in any of the kernels' files."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit


def cached_kernel(depends_on: Sequence[Path] = (), **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator that compiles with `njit(**options)`, and keeps the machine code on disk."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        name_by_sources(function, depends_on)
        try:
            return njit(function, cache=True, **options)
        except RuntimeError:  # no folder can be written to
            return njit(function, **options)

    return compile_lazily


def name_by_sources(function: Callable[..., Any], depends_on: Sequence[Path] = ()) -> Callable[..., Any]:
    """Numba checks only the file that defines a kernel, though it compiles in the functions and constants of others. So
    the kernel's name, by which Numba files it, gets a digest of every Python file in its folder and of `depends_on`.
    """
    function.__qualname__ += "_" + _digest(Path(inspect.getfile(function)).parent, *depends_on)
    return function


@cache
def _digest(folder: Path, *other_files: Path) -> str:
    sources = [file.read_bytes() for file in (*sorted(folder.rglob("*.py")), *other_files)]
    return hashlib.sha256(b"\0".join(sources)).hexdigest()[:12]
