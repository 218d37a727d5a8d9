"""The settings that a PIC checkpoint stores."""

import inspect
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils.versions import require_version

require_version("transformers>=5.24", "This PIC checkpoint's code needs it: pip install --upgrade transformers")

CHECKPOINT_VERSION = 5
CHOICES = {
    "carrier": ("kv", "embeddings"),
    "mask": ("block", "global"),
    "form": ("selected", "states", "corrected", "plain"),
    "blocks": ("equal", "dense", "salient"),
    "salience": ("counted", "learned"),
    "method": ("one-pass", "exact"),
}


class PicCompressorConfig(PreTrainedConfig):
    """Names the frozen models, and describes what is trained on top of them.

    Args:
        base_model: Hub id or folder of the model whose layers compress the text.
        base_revision: its commit; pinned when the base is first loaded from the Hub.
        decoder_model, decoder_revision: the model that reads the memory, if it is not the base (`embeddings` only).
        base_hub_id, decoder_hub_id: what an upload names in place of a local folder.
        carrier: `kv` (a key and a value in every layer) or `embeddings` (one input embedding).
        mask: `block` (PIC: a memory token sees its own block) or `global` (PCC: it sees its whole segment).
        form: `selected` slots keep the keys and values that matter, unevenly among heads (the default for `kv`);
            `states` slots stand for one token's inner states (the default for `embeddings`); `corrected` slots pool
            their block (the default with a `decoder_model`); `plain` is the paper's form.
        blocks: how a segment is cut into blocks; `salient` by default, `equal` in the plain form.
        salience: what a token is worth; `counted` from its rarity, or `learned` from where answers lie.
        method: how `compress` scores cells: by the compressor, in `one-pass`, or by the `exact` oracle.
        fit_values: an even memory's values are fitted to the attention that was dropped. That reads the text twice.
            Training on even memories turns it off.
        ratio: tokens to a slot, where `compress` is given no other.
        segment_size: the most tokens that attend to each other.
        context_slots: how many of the slots before it a segment attends to (`selected` only); with 0 it stands alone.
            On a GPU it attends to up to as many tokens instead, and grows to 1,024 tokens, so that none waits.
        compressor_layers: how many of the base's layers memory tokens run through; all, for `corrected` kv slots.
        lora_rank, lora_targets: the compressor's adapter. Alpha equals the rank.
        correction_rank: the rank of the key and value corrections.
        prompt_length: the number of embeddings in the task prompt; 0 where none has been trained.
        lead_length: how many of them, at its end, follow the question and lead into the answer.
        focus_heads: the decoder's heads, as [layer, head], by which `ask` finds what to read of a long memory.
            Without them it reads everything. `training.find_focus_heads` sets them.
        answer_opening: the words that open an answer where there is no task prompt. A quote that they open ends it.
        answer_rank: the rank of the answer adapter, which acts on `ask`'s prompt, question and answer; 0 for none.
        decline_threshold: `ask` declines where the adapter gives declining a higher probability than this.
        system_prompt: stands in the sink, in place of the chat template's default one.
    """

    model_type = "pic_compressor"

    base_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    base_revision: str | None = None
    decoder_model: str | None = None
    decoder_revision: str | None = None
    base_hub_id: str | None = None
    decoder_hub_id: str | None = None
    carrier: str = "kv"
    mask: str = "block"
    form: str = ""
    blocks: str = ""
    salience: str = "counted"
    method: str = "one-pass"
    fit_values: bool = True
    ratio: float = 4
    segment_size: int = 256
    context_slots: int = 0
    compressor_layers: int | None = None
    lora_rank: int = 16
    lora_targets: tuple[str, ...] | list[str] = ("q_proj", "k_proj", "v_proj", "o_proj", "down_proj")
    correction_rank: int = 16
    prompt_length: int = 0
    lead_length: int = 0
    focus_heads: list[list[int]] | None = None
    answer_opening: str = ""
    answer_rank: int = 0
    decline_threshold: float = 0.5
    system_prompt: str | None = None
    format_version: int = CHECKPOINT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        if not self.form:
            self.form = "selected" if self.carrier == "kv" else "corrected" if self.decoder_model else "states"
        if not self.blocks:
            self.blocks = "equal" if self.form == "plain" else "salient"
        self.lora_targets = list(self.lora_targets)
        kwargs.pop("spread", None)  # checkpoints of formats 2 and 3 may name one; slots are always spread evenly
        if __package__ == "pic_compressor.model":  # the installed pipeline serves, and no repository's need be trusted
            kwargs.pop("custom_pipelines", None)
        super().__post_init__(**kwargs)
        self.check()

    @property
    def answer_closing(self) -> str:
        """The quote that `answer_opening` leaves open, if it is in use and does."""
        return '"' if not self.prompt_length and self.answer_opening.endswith('"') else ""

    @classmethod
    def take_fields(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Remove and return those of a call's `options` that are settings of this config."""
        return {name: options.pop(name) for name in inspect.get_annotations(cls) if name in options}

    def check_method(self, method: str | None) -> str:
        """`method`, or else this config's."""
        if (method := method or self.method) not in CHOICES["method"]:
            raise ValueError(f"method must be one of {', '.join(CHOICES['method'])}, not {method!r}.")
        if method == "exact" and self.form != "selected":
            raise ValueError("method='exact' chooses among keys and values: it needs carrier='kv' and form='selected'.")
        return method

    def check(self) -> None:
        """Raise a `ValueError` that names the first setting that cannot work."""
        if self.format_version > CHECKPOINT_VERSION:
            raise ValueError(
                f"This checkpoint has format {self.format_version}, and this release reads up to "
                f"{CHECKPOINT_VERSION}. Upgrade brillm-pic."
            )
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        self.check_method(None)
        for name in ("ratio", "segment_size", "lora_rank", "correction_rank", "compressor_layers"):
            if getattr(self, name) is not None and not getattr(self, name) >= 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}.")
        if self.answer_rank < 0 or not 0 <= self.decline_threshold <= 1:
            raise ValueError("answer_rank must be at least 0, and decline_threshold between 0 and 1.")
        if self.carrier == "kv" and (self.decoder_model or self.form == "plain"):
            raise ValueError(
                "The kv carrier runs the decoder's own layers: decoder_model and form='plain' need "
                "carrier='embeddings'."
            )
        if self.carrier == "kv" and self.form == "corrected" and self.compressor_layers:
            raise ValueError("Corrected kv slots need memory tokens in every layer: leave compressor_layers out.")
        if self.carrier == "embeddings" and self.form == "selected":
            raise ValueError("form='selected' chooses among keys and values, and needs carrier='kv'.")
        if self.form == "states" and (self.carrier == "kv" or self.decoder_model):
            raise ValueError(
                "form='states' writes the base's own states: it needs carrier='embeddings', and no decoder_model."
            )
        if self.context_slots < 0 or (self.context_slots and self.form != "selected"):
            raise ValueError(f"context_slots must be 0, or more in the selected form, not {self.context_slots}.")
