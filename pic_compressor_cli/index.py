"""`pic-compressor index`"""

import math
import re
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from pic_compressor import MemoryStore
from pic_compressor.store.folders import is_store, sync

from .inputs import load_model, say
from .options import IndexOptions


def run(options: IndexOptions) -> None:
    budget = None if options.budget is None else parse_size(options.budget)
    if (options.remove or not options.files) and not is_store(options.store):
        raise ValueError(f"There is no store in {options.store}. Name the files or folders to index.")
    for name in () if options.remove else options.files:
        Path(name).stat()
    state = PartialState(cpu=options.device == "cpu" or not torch.accelerator.is_available())
    model = load_model(replace(options, device=options.device or str(state.device)))
    with state.main_process_first():
        rebuild = options.rebuild and state.is_main_process
        store = MemoryStore(options.store, model, options.ratio, options.bits, budget, rebuild, compress=False)
    if options.remove:
        return state.on_main_process(remove)(store, options.files)

    shares = gather_object([asdict(sync(store, options.files, state.process_index, state.num_processes))])
    if state.is_main_process:
        changes = {kind: [name for share in shares for name in share[kind]] for kind in shares[0]}
        for problem in changes["refused"]:
            say(f"Passed over: {problem}")
        say("Files: " + ", ".join(f"{len(names):,} {kind}" for kind, names in changes.items()) + ".")
    needed, free = store.missing_bytes(), shutil.disk_usage(store.path).free
    if store.budget is None and needed > free:
        raise ValueError(
            f"The memories need {size(needed)} of disk, and {size(free)} are free. The texts are stored; "
            "give a --budget, within which memories are made on first use."
        )
    if state.is_main_process:
        say(
            f"The new memories will take {size(needed)} of disk, of {size(free)} free."
            if store.budget is None
            else f"Memories are made on first use, within {size(store.budget)}; the rest would take {size(needed)}."
        )
    state.wait_for_everyone()
    if store.budget is None:
        store.compress_missing(state.process_index, state.num_processes)
    state.wait_for_everyone()
    if state.is_main_process:
        say(f"{options.store} holds {len(store):,} document{'s' * (len(store) != 1)} in {size(store.nbytes)}.")
    state.destroy_process_group()


def remove(store: MemoryStore, names: list[str]) -> None:
    stored, found = list(store), {}
    for name in names:
        found[name] = [id for id in stored if id == name or Path(id).is_relative_to(Path(name).resolve())]
        if not found[name]:
            raise ValueError(f"{store.path} holds no document {name}, so nothing was removed.")
    doomed = {id for ids in found.values() for id in ids}
    for id in doomed:
        store.remove(id)
    say(f"Documents removed: {len(doomed):,}.")


def parse_size(text: str) -> float:
    if text.lower() == "none":
        return math.inf
    if not (match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())):
        raise ValueError(f"--budget takes a size such as 500MB or 1.5GB, or none; not {text!r}.")
    return float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
