"""Puts the recorded results, and what they show that the shipped checkpoints cannot do, on their cards."""

from typing import Any

import pic_compressor
from pic_compressor import PicCompressorModel
from pic_compressor.model.hub.card import current_record
from pic_compressor.model.hub.checkpoints import save_card

from . import decoders, harness, images, short_answers, strings

CREDITS = {
    "XQuAD": "XQuAD, English (Artetxe et al. 2020)",
    "NQ": "Natural Questions, as chosen for QED (Kwiatkowski et al. 2019; Lamm et al. 2020)",
    "answers": "XQuAD, English (Artetxe et al. 2020)",
    "chinese": "XQuAD, Chinese (Artetxe et al. 2020)",
    "strings": "Exact strings in generated documents",
}
BASE_LIMITS = [
    "The decoder is very small. From the full text it still misses a third or more of the short English questions, and "
    "solves almost no GSM8K problems.",
    "The decoder answers Chinese questions poorly, from text and from memory.",
]
LIMITS = {
    "adapter": [
        "The answer adapter was trained on English alone. It copies from the text: it cannot count, add or reason.",
    ],
    "kv": [
        "Free replies hold the answer nearly as often as from the text, but often in other words.",
        "It is not lossless: at 4x it loses some of the exact strings that the text gives, and at 16x more.",
    ],
    "images": [
        "It also reads images: give `compress` or `ask` a PIL image, which needs Pillow.",
        "It was trained on 46 pictures. For text it is only calibrated, and has not been measured.",
    ],
    "embeddings": [
        "It keeps the words that SQuAD tends to ask for, with some of their context, and loses the others.",
        "It was not trained to rebuild its text or to keep exact strings, and is measured only on short answers.",
    ],
}


def embeddings_answers() -> dict[str, Any]:
    return {
        f"{CREDITS.get(title, title)}: `embeddings`, {result['ratio']}x": {
            key: value for key, value in result.items() if key != "leads"
        }
        for title, result in harness.recorded("embeddings")["sets"].items()
    }


def through_the_adapter(model: PicCompressorModel) -> dict[str, Any]:
    """What `short_answers` measured."""
    found, titles = {}, short_answers.READS | {"4": "memory", "16": "Memory at 16x", "4 even": "Memory, even heads"}
    headings = {"f1": "f1", "declined": "Declined, %"}
    for key, result in harness.recorded("short-answers")[harness.short_name(model)].items():
        data, name, _ = key.split("/")
        conditions = {
            titles[read]: {heading: scores[metric] for metric, heading in headings.items() if metric in scores}
            for read, scores in result["conditions"].items()
        }
        title = f"{CREDITS.get(data, data)}: {short_answers.SETS[name].lower()}, {result['questions']:,} questions"
        found[title] = result | {"conditions": conditions}
    return found


def on_pictures() -> dict[str, Any]:
    found = harness.recorded("images")["quality"]
    headings = {"f1": "Questions right, %", "share_of_full_text": "% of the whole image's"}
    conditions = {
        {"Memory, 8x": "memory", **images.TITLES}.get(name, name): {
            heading: own[key] for key, heading in headings.items()
        }
        for name, own in found["conditions"].items()
    }
    setting = {"carrier": "kv", "ratio": 8, "dtype": "float32", "documents": found["pictures"]}
    title = "Photographs from scikit-image (model-labelled), and drawn receipts, charts and pages"
    return {title: setting | {"questions": found["questions"], "conditions": conditions}}


def beside_the_text(model: PicCompressorModel) -> dict[str, Any]:
    """What `decoders` measured."""
    found = {}
    for part, rows in harness.recorded("decoders").items():
        for ratio in (4, 16) if (own := rows.get(decoders.title_of(model))) else ():
            names = {str(ratio): "memory"} | {name: name for name in harness.CONTROLS if name in own["f1"]}
            conditions = {
                title: {"f1": own["f1"][name]["f1"], "Holds the answer, %": own["holds"][name]["f1"]}
                for name, title in names.items()
            }
            setting = {"carrier": "kv", "ratio": ratio, "dtype": own["weights"], "conditions": conditions}
            found[f"{CREDITS[part]}: {ratio}x"] = own | setting
    return {title: {key: x for key, x in own.items() if key not in ("f1", "holds")} for title, own in found.items()}


def fidelity() -> dict[str, Any]:
    parts = harness.recorded("fidelity")

    def result(part: str, headings: dict[str, str]) -> dict[str, Any]:
        own = parts[part]["conditions"]
        controls = [key for key in ("full_text", "truncation", "no_context") if key in own]
        reads = {"memory": own["kv 4"]} | {key: own[key] for key in controls}
        conditions = {name: {title: s[key] for key, title in headings.items()} for name, s in reads.items()}
        return {**parts[part], "carrier": "kv", "ratio": 4, "conditions": conditions}

    return {
        "XQuAD, English, through `generate` with no task prompt": result(
            "replies", {"holds_answer": "Holds the answer, %", "like_text": "Word F1 with the text's reply"}
        ),
        "English Wikipedia, continued and repeated": result(
            "language", {"perplexity": "Perplexity of the continuation", "reconstruction": "Tokens rebuilt, %"}
        ),
        "Exact strings in generated documents, asked for": result(
            "strings", {f"{kind} asked": f"{kind.capitalize()}, %" for kind in strings.KINDS}
        ),
    }


def main() -> None:
    default, embeddings = harness.both_carriers(pic_compressor.DEFAULT_CHECKPOINT).values()
    write(default, through_the_adapter(default) | fidelity(), [*LIMITS["adapter"], *LIMITS["kv"], *BASE_LIMITS])
    write(embeddings, embeddings_answers(), [*LIMITS["embeddings"], *BASE_LIMITS])
    for folder in set(pic_compressor.CHECKPOINTS.values()) - {pic_compressor.DEFAULT_CHECKPOINT}:
        model = PicCompressorModel.from_pretrained(folder, dtype="bfloat16")
        if model.layout.vision:
            write(model, on_pictures(), LIMITS["images"])
        elif model.answer_adapter:
            write(model, through_the_adapter(model), LIMITS["adapter"])
        else:
            write(model, beside_the_text(model), [])


def write(model: PicCompressorModel, results: dict[str, Any], limits: list[str]) -> None:
    model.record = {**current_record(model), "results": results, "limits": limits}
    save_card(model, model.name_or_path)
