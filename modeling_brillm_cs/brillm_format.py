"""Reads the files of BriLLM 0.5, as its authors' code writes them, into a graph network.

Their state dict has `weights` (R, d, d) and `biases` (R, 1, d), `node_bias` (V, 1, d) and `positions` (1, 512, 1).
Row 0 is shared by all edges whose frequency is 0. The other edges take the next rows, in the order of the vocabulary's
file. Here the shared row becomes W_0, and an edge's own row is stored as its difference from that.
"""

import json
import os
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from .configuration_brillm_cs import BrillmCsConfig
from .edges import chunk_size
from .network import GraphNetwork

# What may differ from the published model. All else follows from the weights.
CHANGEABLE = (
    "memory", "memory_size", "sketch_matrix", "decays", "sketch_rank", "recent_steps", "max_positions",
    "position_scheme", "heavy_hitters", "count_sketch_bytes", "topics", "window_size", "tail_buckets", "tail_slots",
)  # fmt: skip
UNLISTED = -1  # An edge that the list leaves out owns a matrix.
NO_WEIGHT = -1e4  # Their mean leaves out the first token's energy once there is another.
WALKS, WALK_LENGTH = 256, 32
HEADROOM = 1.5  # over the largest number of the signal on those walks

File = str | os.PathLike


def _read_json(file: File, **options: Any) -> Any:
    try:
        return json.loads(Path(file).read_bytes(), **options)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file} is not the JSON that BriLLM reads: {error}") from error


def read_vocabulary(file: File) -> dict[str, int]:
    vocabulary = _read_json(file)
    is_numbered = isinstance(vocabulary, dict) and all(type(number) is int for number in vocabulary.values())
    if not is_numbered or sorted(vocabulary.values()) != list(range(len(vocabulary))):
        raise ValueError(f"{file} is not a vocabulary: it must give each token one of the numbers 0, 1, 2, ...")
    return vocabulary


def read_frequencies(file: File | None, vocabulary: dict[str, int]) -> Tensor:
    """Each edge's count, or `UNLISTED`: (V, V). A list has millions of entries, so rows are packed as it is parsed."""
    size, places = len(vocabulary), {token: place for place, token in enumerate(vocabulary)}
    frequencies = torch.full((size, size), UNLISTED, dtype=torch.int32)
    if file is None:
        return frequencies

    def pack(entries: dict[str, Any]) -> Any:
        if isinstance(next(iter(entries.values()), None), np.ndarray):
            return entries
        row = np.full(size + 1, UNLISTED, np.int32)  # Tokens outside the vocabulary go to the last place.
        counts = np.ceil(np.array(list(entries.values()), float)).clip(0, 2**31 - 1)
        row[[places.get(token, size) for token in entries]] = counts
        progress.update()
        return row[:size]

    with tqdm(total=size, desc="Reading edges", unit="node", delay=2) as progress:
        rows = _read_json(file, object_hook=pack)
    if not isinstance(rows, dict) or not all(isinstance(row, np.ndarray) for row in rows.values()):
        raise ValueError(f"{file} is not an edge list: it must map each token to the frequencies of those after it.")
    for token in rows.keys() & places.keys():
        frequencies[places[token]] = torch.from_numpy(rows[token])
    return frequencies


def read_weights(file: File) -> dict[str, Tensor]:
    """From a bare state dict, or from a checkpoint of their training. The file is mapped, and none of it is run."""
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise ValueError(
            f"{file} cannot be read as tensors that torch.save wrote. It may be cut short, be a Git LFS pointer, or "
            "hold objects that loading would have to run."
        ) from error
    stored = stored.get("model_state_dict", stored) if isinstance(stored, dict) else {}
    tensors = {str(name).removeprefix("module."): value for name, value in stored.items() if torch.is_tensor(value)}
    if any(name.startswith("network.") for name in tensors):
        raise ValueError(
            f"{file} has one table for each node, as BriLLM had before edges shared a matrix. It is not read."
        )
    names = "weights", "biases", "node_bias", "positions"
    if missing := [name for name in names if name not in tensors or tensors[name].ndim != 3]:
        raise ValueError(f"{file} is not a state dict of BriLLM 0.5: it has no {', '.join(missing)} of three axes.")
    rows, _, width = tensors["weights"].shape
    shapes = [tuple(tensors[name].shape) for name in names]
    if shapes != [(rows, width, width), (rows, 1, width), (shapes[2][0], 1, width), (1, shapes[3][1], 1)]:
        raise ValueError(f"The shapes in {file} do not fit together: {dict(zip(names, shapes, strict=True))}.")
    return tensors


class BrillmFiles:
    """A state dict, with the vocabulary and the edge list that it was trained with."""

    def __init__(self, weights: File, vocabulary: File, edges: File | None) -> None:
        self.tensors, tokens = read_weights(weights), read_vocabulary(vocabulary)
        if len(self.tensors["node_bias"]) != len(tokens):
            nodes = len(self.tensors["node_bias"])
            raise ValueError(f"{weights} has {nodes:,} nodes, and {vocabulary} has {len(tokens):,} tokens.")
        self.frequencies = read_frequencies(edges, tokens)
        self.edges, self.bigrams = (
            torch.nonzero(chosen.flatten())[:, 0] for chosen in (self.frequencies != 0, self.frequencies > 0)
        )
        if (owned := len(self.tensors["weights"]) - 1) != len(self.edges):
            found = f"{edges} lists {len(self.edges):,}" if edges else "no edge list says which they are"
            raise ValueError(
                f"{weights} has matrices for {owned:,} edges, and {found}. Give the word_frequency file that it was "
                "trained with, or none if it was trained without --sparse."
            )

    def config(self, **settings: Any) -> BrillmCsConfig:
        """Any memory but their own is read through a linear map, which `imitate` fits, and a limit, which it sets."""
        if unknown := sorted(settings.keys() - CHANGEABLE):
            raise ValueError(f"A converted model cannot set {', '.join(unknown)}. It can set {', '.join(CHANGEABLE)}.")
        size, _, width = self.tensors["node_bias"].shape
        theirs = {"memory": "mean", "memory_size": width, "max_positions": self.tensors["positions"].shape[1] + 1}
        memory_size = width if settings.get("memory", "mean") == "mean" else 4 * width
        defaults = {"position_scheme": "brillm_decoding", "heavy_hitters": bool(settings.get("count_sketch_bytes"))}
        settings = {**theirs, "memory_size": memory_size, **defaults, **settings}
        sizes = {"max_edges": len(self.edges), "num_edges": len(self.edges), "num_bigrams": len(self.bigrams)}
        readout = any(settings[name] != value for name, value in theirs.items())
        return BrillmCsConfig.published(
            vocab_size=size, hidden_size=width, readout=readout, signal_limit=float(readout), **sizes, **settings
        )

    @torch.no_grad()
    def load_into(self, network: GraphNetwork) -> None:
        weights, biases, table = self.tensors["weights"], self.tensors["biases"], network.edges.weight
        shared = torch.cat([weights[0], biases[0]]).float()
        size = chunk_size(table, shared.numel())
        for start in tqdm(range(0, len(table), size), desc="Converting", unit="block", delay=2):
            rows = slice(1 + start, 1 + start + size)
            table[start : start + size] = torch.cat([weights[rows], biases[rows]], dim=1).float() - shared
        common = {
            "edges.weight": table,
            "shared.weight": shared[:-1].T,
            "shared_bias": shared[-1],
            "start_bias.weight": self.tensors["node_bias"][:, 0].float(),
            "graph.edges": self.edges.int(),
            "graph.bigrams": self.bigrams.int(),
            "graph.counts": self.frequencies.flatten()[self.bigrams],
        }
        positions = torch.nn.functional.pad(self.tensors["positions"][0].float(), (0, 0, 1, 0), value=NO_WEIGHT)
        published = {**common, "memory.position_weights": positions}
        network.load_state_dict(common if network.config.readout else published, strict=False)
        if network.config.readout:
            with torch.device("meta"):
                original = GraphNetwork(self.config(position_scheme=network.config.position_scheme))
            original.load_state_dict(published, strict=False, assign=True)
            imitate(network, original, _random_walks(original))


def _random_walks(network: GraphNetwork) -> Tensor:
    """Texts that follow the edges' frequencies: (WALKS, WALK_LENGTH)."""
    prior, generator = network.graph.tables()[1], torch.Generator().manual_seed(0)
    tokens = [torch.multinomial(prior.unigram, WALKS, replacement=True, generator=generator)]
    while len(tokens) < min(WALK_LENGTH, network.config.max_positions):
        tokens.append(torch.multinomial(prior.after(tokens[-1]), 1, generator=generator)[:, 0])
    return torch.stack(tokens, dim=1)


@torch.no_grad()
def imitate(network: GraphNetwork, original: GraphNetwork, tokens: Tensor) -> None:
    """Fit the readout by ridge regression, so that a new memory gives nearly the signal that the edges know."""
    tokens = tokens[:, : network.memory.max_length]
    trace = original(original.edges.weight, tokens, None, original.empty_state(len(tokens)))
    states = [network.empty_state(len(tokens)).memory]
    for position, energy in enumerate(trace.energies.unbind(1)):
        states.append(network.memory(states[-1], energy, torch.full((len(tokens),), position)))
    inputs = torch.nn.functional.pad(torch.stack(states[1:], dim=1).flatten(0, 1), (0, 1), value=1.0).double()
    gram = inputs.T @ inputs
    ridge = 1e-4 * gram.diag().mean() * torch.eye(len(gram))
    solution = torch.linalg.solve(gram + ridge, inputs.T @ trace.signals.flatten(0, 1).double())
    network.readout.load_state_dict({"weight": solution[:-1].T, "bias": solution[-1]})
    # Energies feed the signal that drives them, and without a limit a decaying memory may let both grow without end.
    network.config.signal_limit = round(HEADROOM * float(trace.signals.abs().max()), 3)
