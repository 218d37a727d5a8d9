"""The settings of a BriLLM-CS model."""

import os
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedConfig

from .ownership import MODEL_TYPE, check_folder

FORMAT_VERSION = 3
MEMORY_NAMES = ("mean", "sketch", "projection", "learned", "hybrid")
POSITION_SCHEMES = ("standard", "brillm_decoding", "brillm_training")
MAX_VOCAB_SIZE = 46_340  # A pair of tokens is stored as one int32.
SKETCH_BYTES = range(256, 2**30)

PUBLISHED: dict[str, Any] = {
    "memory": "mean",
    "position_encoding": True,
    "readout": False,
    "node_terms": False,
    "bigram_prior": False,
    "energy_scale": 1.0,
    "heavy_hitters": False,
    "prior_order": 2,
    "signal_size": 0,
    "edge_rank": 0,
}
# What a checkpoint of format version 1 means by the settings that it does not name.
VERSION_1 = {"signal_size": 0, "edge_rank": 0, "prior_order": 2, "topics": False}


def option(default: Any, description: str) -> Any:
    """A dataclass field that is also a command-line flag and a key of a recipe."""
    return field(default=default, metadata={"help": description})


@dataclass
class Architecture:
    """Everything about a model that its trainer chooses."""

    vocab_size: int = option(4000, "Nodes of the graph.")
    hidden_size: int = option(32, "Numbers in an energy.")
    max_edges: int = option(20_000, "How many of the most frequent edges own a matrix.")
    signal_size: int = option(
        0, "Numbers in a wide signal, read through a gated unit. 0 is a linear one of hidden_size."
    )
    edge_rank: int = option(0, "Numbers of the signal that a node's or an edge's own matrix reads. 0 is all.")
    memory: str = option("hybrid", f"How history is kept: {', '.join(MEMORY_NAMES)}.")
    memory_size: int = option(128, "Numbers in the memory's state.")
    sketch_matrix: str = option("hadamard", "The fixed matrix of a sketch: hadamard or rademacher.")
    decays: list[float] | None = option(None, "Each governs an equal share of a sketch. By default they suit its size.")
    sketch_rank: int = option(32, "Largest rank of the learned memory's projection.")
    recent_steps: int = option(2, "Energies that the hybrid memory keeps exactly.")
    max_positions: int = option(512, "Longest text that the mean and projection memories read.")
    position_encoding: bool = option(False, "Add a sinusoidal position encoding to each energy.")
    position_scheme: str = option("standard", f"Whose position encoding it is: {', '.join(POSITION_SCHEMES)}.")
    readout: bool = option(True, "Read the memory through a linear map.")
    signal_limit: float = option(0.0, "Clip the readout to this size. At 0 it goes through LayerNorm instead.")
    node_terms: bool = option(True, "Give each node a matrix as a source, a bias as a target and a vector to remember.")
    bigram_prior: bool = option(True, "Add the Kneser-Ney bigram log-probability to each score.")
    prior_order: int = option(5, "Tokens in the prior's longest n-grams. Above 2 it has phrases as well as bigrams.")
    complete_order: int = option(2, "N-grams up to this length are all kept. Longer ones need two documents.")
    max_phrases: int = option(2_500_000, "Phrases in the prior. Shorter ones come first, then more widespread ones.")
    energy_scale: float = option(1.5, "Multiplies the energy's norm in a score.")
    heavy_hitters: bool = option(True, "Mix in the document's own n-gram counts.")
    count_sketch_bytes: int = option(0, "Keep those counts in a Count-Sketch of this size. 0 keeps them in a table.")
    topics: bool = option(True, "With heavy hitters, also scale the graph's prediction by the document's own words.")
    window_size: int = option(1024, "Recent tokens whose n-grams are counted exactly.")
    tail_buckets: int = option(1024, "Buckets in each sketch of older n-grams. With 0, only the window is counted.")
    tail_slots: int = option(32, "N-grams that a bucket holds.")
    l1_weight: float = option(0.0, "Weight of the L1 penalty on energies.")
    orthogonality_weight: float = option(0.01, "Weight of the learned memory's orthogonality penalty.")
    consistency_weight: float = option(0.0, "Weight of the consistency loss. At 0 it is only measured.")


class BrillmCsConfig(PreTrainedConfig, Architecture):
    """An `Architecture`, the size of the graph that a corpus gave it, and the record of the run that trained it.

    Its arguments are the fields of `Architecture`, which `brillm-cs train --help` describes.

    Example:
        >>> config = BrillmCsConfig(vocab_size=len(tokenizer), memory="sketch", eos_token_id=tokenizer.eos_token_id)
    """

    model_type = MODEL_TYPE
    keys_to_ignore_at_inference = ["cache", "last_hidden_state"]

    num_edges: int = 0
    num_bigrams: int = 0
    num_phrases: int = 0
    path_bytes: int = 0
    pad_token_id: int | None = None
    eos_token_id: int | None = None
    format_version: int = FORMAT_VERSION
    run: dict[str, Any] | None = None
    last_training: dict[str, Any] | None = None  # what a resumed run has to match

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version == 1:
            kwargs |= VERSION_1
        if self.format_version < FORMAT_VERSION:
            kwargs["format_version"] = FORMAT_VERSION
        if not self.bigram_prior:
            kwargs["prior_order"] = 2  # Phrases extend the prior, so there are none without it.
        super().__post_init__(**kwargs)
        self.check()

    @classmethod
    def published(cls, **settings: Any) -> "BrillmCsConfig":
        """BriLLM as published: the mean memory, position encoding, and the bare norm of the energy as the score.

        Args:
            settings: Fields of `Architecture`, which override the published ones.

        Example:
            >>> config = BrillmCsConfig.published(vocab_size=len(tokenizer))
        """
        return cls(**{**PUBLISHED, "memory_size": settings.get("hidden_size", cls.hidden_size), **settings})

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        """Write `config.json`, unless the folder has one of another kind."""
        check_folder(save_directory)
        os.makedirs(save_directory, exist_ok=True)
        # The config marks a folder as ours, so it comes before the code that the stock method copies.
        self.to_json_file(os.path.join(save_directory, "config.json"))
        super().save_pretrained(save_directory, *args, **kwargs)

    @property
    def sketch_size(self) -> int:
        """The numbers of the memory that are not exact energies."""
        return self.memory_size - (self.recent_steps * self.hidden_size if self.memory == "hybrid" else 0)

    @property
    def sketch_decays(self) -> list[float]:
        """A decay needs `hidden_size` numbers to keep a whole energy, so a larger sketch has more of them."""
        by_energies = {0: [0.7], 1: [0.7], 2: [0.7, 0.97]}
        return self.decays or by_energies.get(self.sketch_size // self.hidden_size, [0.3, 0.6, 0.85, 0.97])

    def check(self) -> None:
        """Raise `ValueError` for settings that make no model."""
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint has format version {self.format_version}, and this code reads up to "
                f"{FORMAT_VERSION}. Upgrade brillm-pic."
            )
        sizes = "vocab_size hidden_size memory_size sketch_rank recent_steps max_positions tail_slots"
        orders = dict.fromkeys(("prior_order", "complete_order"), 2)
        optional = dict.fromkeys(
            ("max_edges", "max_phrases", "signal_size", "signal_limit", "edge_rank", "tail_buckets"), 0
        )
        for name, least in {**dict.fromkeys(sizes.split(), 1), **optional, **orders, "window_size": 8}.items():
            if getattr(self, name) < least:
                raise ValueError(f"{name} must be at least {least}, not {getattr(self, name)}.")
        if self.vocab_size > MAX_VOCAB_SIZE:
            raise ValueError(
                f"vocab_size is {self.vocab_size:,}, and the graph holds at most {MAX_VOCAB_SIZE:,} nodes."
            )
        if self.memory not in MEMORY_NAMES:
            raise ValueError(f"memory must be one of {', '.join(MEMORY_NAMES)}, not {self.memory!r}.")
        if self.position_scheme not in POSITION_SCHEMES:
            raise ValueError(
                f"position_scheme must be one of {', '.join(POSITION_SCHEMES)}, not {self.position_scheme!r}."
            )
        if self.count_sketch_bytes and int(self.count_sketch_bytes) not in SKETCH_BYTES:
            raise ValueError(
                f"count_sketch_bytes must be 0, or from {SKETCH_BYTES[0]} to {SKETCH_BYTES[-1]:,}, "
                f"not {self.count_sketch_bytes:,}."
            )
        if self.sketch_matrix not in ("hadamard", "rademacher"):
            raise ValueError(f"sketch_matrix must be hadamard or rademacher, not {self.sketch_matrix!r}.")
        if not all(0 <= decay <= 1 for decay in self.sketch_decays):
            raise ValueError(f"decays must be numbers from 0 to 1, not {self.decays}.")
        if not self.readout and self.memory_size != self.hidden_size:
            raise ValueError(f"Without a readout, memory_size must equal hidden_size ({self.hidden_size}).")
        if self.signal_size and not self.readout:
            raise ValueError("A wide signal comes from the readout, so without one signal_size must be 0.")
        if self.memory == "mean" and self.memory_size % self.hidden_size:
            raise ValueError(f"The mean memory needs a memory_size that is a multiple of {self.hidden_size}.")
        size = self.sketch_size
        if size < 0:
            raise ValueError(f"memory_size {self.memory_size} cannot hold recent_steps={self.recent_steps} energies.")
        fixed_hadamard = self.memory in ("sketch", "hybrid") and self.sketch_matrix == "hadamard"
        if (fixed_hadamard or self.memory == "learned") and size & (size - 1):
            other = ', or set sketch_matrix="rademacher"' if fixed_hadamard else ""
            raise ValueError(
                f"A Hadamard sketch needs a size that is a power of two, and memory_size {self.memory_size} "
                f"leaves it {size} numbers. Change memory_size{other}."
            )


BrillmCsConfig.register_for_auto_class()
