"""A peer in an environment of its own: each line of its input is a JSON request, and gets one line of JSON back.

It imports only the standard library, as both ends use it.
"""

import json
import subprocess
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any


class Remote:
    """Starts a module of this package under another Python, and gives it `setting`."""

    def __init__(self, python: str, module: str, **setting: Any) -> None:
        command, pipe = [python, "-m", f"{__package__}.{module}"], subprocess.PIPE
        self.module = module
        self.process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=Path(__file__).parents[2])
        print(json.dumps(setting), file=self.process.stdin, flush=True)

    def call(self, **request: Any) -> Any:
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (reply := self.process.stdout.readline()):
            raise RuntimeError(f"{self.module} has stopped: its error is above.")
        return json.loads(reply)

    def close(self) -> None:
        self.process.communicate()


def serve(make_worker: Callable[..., Any]) -> None:
    """The other end: a request's `call` names the worker's method, and the rest are its arguments."""
    with redirect_stdout(sys.stderr):
        worker = make_worker(**json.loads(sys.stdin.readline()))
    for line in sys.stdin:
        request = json.loads(line)
        with redirect_stdout(sys.stderr):
            reply = getattr(worker, request.pop("call"))(**request)
        print(json.dumps(reply), flush=True)
