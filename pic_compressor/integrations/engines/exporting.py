"""A chat with memories as a file and a request, for a client that talks to the engine itself."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...engine.sampling import Sampling
from ...model.decoder.window import check_window
from ...model.export import split_prompt
from ...model.hub.saving import check_replaceable, replacing
from .cells import Cells
from .folder import PrefixFolder
from .replica import Prefix, Replica, Request

TENANT = "export"  # which is no key's name, so a server that shares the folder leaves these files alone
KIND = "an exported request"


def export_request(replica: Replica, messages: Sequence[Mapping[str, Any]], max_tokens: int, path: str) -> Prefix:
    """Write the chat up to its last memory into the replica's folder, and the body of a greedy request to `path`."""
    reader, sampling = replica.model.reader, Sampling(max_tokens=max_tokens)
    parts, ids = split_prompt(reader, reader.layout.chat(messages, add_generation_prompt=True))
    check_window(replica.window, parts[1:], len(parts[0]) + len(ids) + max_tokens)
    cells = Cells.of(reader, parts)
    prefix = replica.write(PrefixFolder(replica.folder, TENANT).file(cells.digest, replica.suffix), cells)
    with replacing(path, KIND, _is_request) as draft:
        draft.write_text(json.dumps(replica.body(Request(prefix, ids, sampling, TENANT))) + "\n")
    return prefix


def check_destination(path: str) -> None:
    check_replaceable(path, KIND, _is_request)


def _is_request(path: Path) -> bool:
    """Each engine's body begins with the file's name."""
    with path.open("rb") as file:
        return bool(re.match(rb'\{"\w+": "pic-%b-' % TENANT.encode(), file.read(64)))
