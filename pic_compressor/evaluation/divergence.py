"""How far the decoder's predictions from a memory lie from its predictions from the text. Needs no labels."""

from collections.abc import Sequence
from typing import Any

import torch

from ..model.decoder.branches import IGNORE
from ..model.hub.card_tables import CONDITIONS
from ..model.modeling_pic import PicCompressorModel
from ..training.examples import Mix, PicCollator, distillation_examples
from ..training.losses import token_losses
from ..training.objective import predict
from .conditions import conditions, describe_setting
from .report import Scores, summarize

DOCUMENTS = 48


@torch.no_grad()
def evaluate_divergence(
    model: PicCompressorModel, texts: Sequence[str], ratio: float = 4, documents: int = DOCUMENTS
) -> dict[str, Any]:
    """KL(full text ‖ condition), in nats a token, on quotations from each segment and on the text that follows it."""
    rows = distillation_examples(model, texts, Mix())
    rows = rows[:: max(1, len(rows) // documents)][:documents]
    scores: dict[str, Scores] = {
        name: {"kl_quotation": [], "kl_continuation": []} for name in CONDITIONS if name != "full_text"
    }
    for indices, contexts in conditions(model, [row["context"][0] for row in rows], ratio):
        for place, index in enumerate(indices):
            batch = PicCollator()([rows[index]])
            tokens = batch["input_ids"], batch["branch_ids"], batch["labels"]
            is_quote = (batch["branch_ids"] <= rows[index]["quotes"])[batch["labels"] != IGNORE]
            teacher, _ = predict(model, [contexts["full_text"][place]], *tokens)
            for name, score in scores.items():
                losses = token_losses(model.reader, predict(model, [contexts[name][place]], *tokens)[0], teacher).cpu()
                score["kl_quotation"].append(losses[is_quote].tolist())
                score["kl_continuation"].append(losses[~is_quote].tolist())
    return {
        **describe_setting(model, ratio),
        "documents": len(rows),
        "tokens": sum(len(document) for metric in scores["memory"].values() for document in metric),
        "conditions": summarize(scores),
    }
