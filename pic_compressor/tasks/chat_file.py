"""The file of a saved chat: its turns as text, their memory, and its document."""

import json
import os
import time
import uuid
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..files import Document
from ..model.memory.memory import Memory
from ..model.memory.tensor_file import read_tensors, write_tensors
from ..model.modeling_pic import PicCompressorModel
from ..store import MemoryStore
from ..store.folders import is_store

CHAT_VERSION = 1
ROLES = ("memory", "document")  # the parts of a chat that may be memories

State = dict[str, Any]


def read_state(path: str | os.PathLike[str]) -> tuple[State, dict[str, str]]:
    """All that the file holds but for its memories, and the facts of its saving."""
    with safe_open(path, "pt") as file:
        return json.loads(file.get_tensor("state").numpy().tobytes()), file.metadata()


class ChatFiles:
    """Reads and writes one chat's files, and never over another chat's turns."""

    def __init__(self) -> None:
        self._begun = time.time_ns()
        self._versions: dict[Path, str] = {}  # of each file, as this chat last read or wrote it

    def write(self, path: Path, state: State) -> None:
        state = dict(state)
        tensors: dict[str, torch.Tensor] = {}
        if isinstance(document := state["document"], Document):
            state |= {"document": document.text, "places": {"pages": document.pages, "unit": document.unit}}
        for role in ROLES:
            if isinstance(part := state[role], Memory):
                state[role] = {"facts": [part.num_tokens, part.decoder_name, part.fingerprint]}
                tensors |= {f"{role}.{name}": tensor for name, tensor in part.tensors().items()}
            elif isinstance(part, MemoryStore):
                if part.path is None:
                    raise ValueError("A chat about a temporary store cannot be saved. Give the store a folder.")
                state[role] = {"store": os.path.realpath(part.path)}
        tensors["state"] = torch.frombuffer(bytearray(json.dumps(state).encode()), dtype=torch.uint8)
        facts = {"id": uuid.uuid4().hex, "saved": str(time.time_ns())}
        write_tensors(path, "chat", CHAT_VERSION, (tensors, facts), check=lambda: self._check_turns(path, state))
        self._versions[path.resolve()] = facts["id"]

    def _check_turns(self, path: Path, state: State) -> None:
        """A chat from before this one began is replaced on purpose. One that has been saved since is somebody's."""
        try:
            saved, facts = read_state(path)
        except (FileNotFoundError, SafetensorError):  # missing, empty or cut short
            return
        known = self._versions.get(path.resolve())
        is_foreign = int(facts.get("saved", 0)) > self._begun if known is None else known != facts.get("id", "")
        if is_foreign and saved["messages"] != state["messages"][: len(saved["messages"])]:
            raise ValueError(f"Another chat has saved turns in {path} that this one lacks. Save this one elsewhere.")

    def read(self, path: Path, model: PicCompressorModel) -> State:
        """What `write` was given."""
        tensors, facts = read_tensors(path, "chat", CHAT_VERSION)
        state = json.loads(tensors["state"].numpy().tobytes())
        for role in ROLES:
            if not isinstance(saved := state[role], dict):
                continue
            if "facts" in saved:
                held = {name.partition(".")[2]: tensor for name, tensor in tensors.items() if name.startswith(role)}
                state[role] = Memory.from_tensors(held, *saved["facts"]).to(model.device)
            elif is_store(saved["store"]):
                state[role] = MemoryStore(saved["store"], model)
            else:
                raise ValueError(f"{path} is a chat about the store {saved['store']}, which is no longer there.")
        if isinstance(state["document"], str):  # where no places were saved, none are known
            state["document"] = Document(state["document"], **state.get("places", {}))
        self._versions[path.resolve()] = facts.get("id", "")
        return state
