"""`pic-compressor index`"""

import math
import re
import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from _brillm_pic.terminal import say
from pic_compressor import MemoryStore, PicCompressorModel
from pic_compressor.store.folders import Changes, finish, is_store, make_plan, read_files, sync

from .answers import short_path
from .inputs import load_model
from .options import IndexOptions

NAMES_SHOWN = 5  # for each reason to skip


def run(options: IndexOptions) -> None:
    budget = None if options.budget is None else parse_size(options.budget)
    if (options.remove or not options.files) and not is_store(options.store):
        raise ValueError(f"There is no store in {options.store}. Name the files or folders to index.")
    if options.remove and not options.files:
        raise ValueError("Name the files or folders to remove.")
    for name in () if options.remove else options.files:
        Path(name).stat()
    state = PartialState(cpu=options.device == "cpu" or not torch.accelerator.is_available())
    model = load_model(replace(options, device=options.device or str(state.device)))
    with state.main_process_first():
        rebuild = options.rebuild and state.is_main_process
        settings = options.ratio, options.bits, budget, rebuild
        store = MemoryStore(options.store, model, *settings, compress=False, embedder=options.embedder)
    if options.remove:
        return state.on_main_process(remove)(store, options.files)

    failure = update(store, options.files, state)
    if failure and not len(store):
        raise ValueError(failure)
    store.embed_missing(state.process_index, state.num_processes)
    limit = store.cache if store.budget is None else store.budget
    needed, free = store.missing_bytes(), shutil.disk_usage(options.store).free
    if limit is None and needed > free:
        raise ValueError(
            f"The memories need {size(needed)} of disk, and {size(free)} are free. The texts are stored; "
            "give a --budget, within which memories are made on first use."
        )
    if state.is_main_process:
        say(
            f"The new memories will take {size(needed)} of disk, of {size(free)} free."
            if limit is None
            else f"Memories are made on first use, within {size(limit)}; the rest would take {size(needed)}."
        )
    state.wait_for_everyone()
    if limit is None:
        store.compress_missing(state.process_index, state.num_processes)
    state.wait_for_everyone()
    if state.is_main_process:
        say(f"{options.store} holds {len(store):,} document{'s' * (len(store) != 1)} in {size(store.nbytes)}.")
    state.destroy_process_group()
    if failure:
        raise ValueError(failure)


def update(store: MemoryStore, names: list[str], state: PartialState) -> str | None:
    """Bring the store's texts in step with the files. Returns why the command has failed, if it has."""
    plan, own = make_plan(store, names), Changes()
    state.wait_for_everyone()  # every process plans from the same store
    read_files(store, plan, own, state.process_index, state.num_processes)
    changes = plan.changes
    for share in gather_object([own]):
        changes.update(share)
    if state.is_main_process:
        finish(store, plan, changes)
        report(changes)
        kinds = ("added", "replaced", "unchanged", "removed", "refused", "skipped")
        say("Files: " + ", ".join(f"{len(getattr(changes, kind)):,} {kind}" for kind in kinds) + ".")
    state.wait_for_everyone()
    if named := [changes.refused[str(root)] for root in plan.roots if str(root) in changes.refused]:
        return named[0] if len(named) == 1 else f"{len(named):,} of the files that were named could not be read."
    is_clean_removal = changes.removed and not changes.refused
    if names and not (changes.added or changes.replaced or changes.unchanged or is_clean_removal):
        return f"Nothing was indexed: {', '.join(names)} holds no file that could be read."
    return None


def read_folder(name: str, model: PicCompressorModel, ratio: float | None, embedder: str | None = None) -> MemoryStore:
    """The store in that folder, or else a temporary one of its files."""
    if is_store(name):
        return MemoryStore(name, model, ratio)
    store = MemoryStore(None, model, ratio, embedder=embedder)
    report(sync(store, [name]))
    if not len(store):
        raise ValueError(f"{name} holds no file that could be read.")
    return store


def report(changes: Changes) -> None:
    """What was left out, and why."""
    by_reason = defaultdict(list)
    for name, reason in changes.skipped.items():
        by_reason[reason].append(short_path(name))
    for reason, names in by_reason.items():
        more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
        say(f"Skipped ({reason}): {', '.join(names[:NAMES_SHOWN])}{more}")
    say(*(f"Passed over: {problem}" for problem in changes.refused.values()), *changes.notes)


def remove(store: MemoryStore, names: list[str]) -> None:
    stored, found = list(store), {}
    for name in names:
        found[name] = [id for id in stored if id == name or Path(id).is_relative_to(Path(name).resolve())]
        if not found[name]:
            store.remove()  # this may repeat a removal that a reader held up
            raise ValueError(f"{store.path} holds no document {name}, so nothing was removed.")
    doomed = {id for ids in found.values() for id in ids}
    store.remove(*doomed)
    say(f"Documents removed: {len(doomed):,}.")


def parse_size(text: str, flag: str = "--budget") -> float:
    if text.lower() == "none":
        return math.inf
    if not (match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())):
        raise ValueError(f"{flag} takes a size such as 500MB or 1.5GB, or none; not {text!r}.")
    return float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
