"""Puts the recorded results, and what they show that the shipped checkpoints cannot do, on their cards."""

import argparse
from typing import Any

from pic_compressor import PicCompressorModel
from pic_compressor.model.hub.card import current_record
from pic_compressor.model.hub.checkpoints import save_card

from . import fidelity, harness, images, reads, short_answers

TITLES = {  # what the results files call each checkpoint
    "smollm2-135m-kv": ["135M"],
    "smollm2-135m-embeddings": ["135M, embeddings"],
    "smollm2-360m-kv": ["360M", "360M, no adapter"],
    "smollm2-1.7b-kv": ["1.7B, calibrated"],
    "smolvlm-256m-kv": [],
}
CREDITS = {
    "XQuAD": "XQuAD, English (Artetxe et al. 2020)",
    "Chinese XQuAD": "XQuAD, Chinese (Artetxe et al. 2020)",
    "NQ": "Natural Questions, as chosen for QED (Kwiatkowski et al. 2019; Lamm et al. 2020)",
    "replies": "XQuAD, English, as a plain chat without the answer adapter",
    "language": "English Wikipedia, continued and repeated",
    "strings": "Exact strings in generated documents",
}
ADAPTER = "The answer adapter was trained on English alone. It copies from the text: it cannot count, add or reason."
SMALL = "The decoder is very small. Even from the full text it misses many short questions, and most in Chinese."
LIMITS = {
    "smollm2-135m-kv": [
        ADAPTER,
        SMALL,
        "Free replies from a memory are often in other words than those from the text.",
    ],
    "smollm2-135m-embeddings": [
        SMALL,
        "It keeps the words that SQuAD tends to ask for, with some of their context, and loses the others.",
        "It is measured only on short answers. The `kv` checkpoint answers far better.",
    ],
    "smollm2-360m-kv": [ADAPTER, "In Chinese, a memory answers much worse than the text."],
    "smollm2-1.7b-kv": ["It is calibrated and not trained, and loses much at 16x."],
    "smolvlm-256m-kv": [
        "It also reads images: give `compress` or `ask` a PIL image, which needs Pillow.",
        "It was trained on 46 pictures. For text it is only calibrated, and has not been measured.",
    ],
}


def card_result(model: PicCompressorModel, result: dict[str, Any], headings: dict[str, str]) -> dict[str, Any]:
    """A result as cards lay it out, which call the read at the checkpoint's own ratio `memory`."""
    ratio, conditions = model.config.ratio, {}
    for name, scores in result["conditions"].items():
        title = images.READS[name] if model.layout.vision else reads.title(name)
        conditions["memory" if name == f"memory-{ratio:g}" else title] = {
            heading: scores[measure] for measure, heading in headings.items() if measure in scores
        }
    sizes: dict[str, int] = {key: result[key] for key in ("documents", "questions", "tokens") if key in result}
    return {
        "carrier": model.config.carrier,
        "ratio": ratio,
        "dtype": result["dtype"],
        **sizes,
        "conditions": conditions,
    }


def results(model: PicCompressorModel, titles: list[str]) -> dict[str, Any]:
    found = {}
    for title, name, result in short_answers.rows():
        if title in titles:
            headings = {"declined": "Declined, %"} if name == "neighbours" else {"f1": "F1", "declined": "Declined, %"}
            heading = f"{CREDITS[result['data']]}: {result['questions']:,} questions, on {short_answers.SETS[name]}"
            found[heading + ", without an answer adapter" * (not result["adapter"])] = card_result(
                model, result, headings
            )
    for title in titles:
        for part, result in harness.recorded("fidelity").get(title, {}).items():
            if "memory-4" in result["conditions"]:
                found[CREDITS[part]] = card_result(model, result, fidelity.MEASURES[part])
    for name, title in images.SETS.items() if model.layout.vision else ():
        result = harness.recorded("images")[name]
        pictures, questions = map(sum, zip(*result["kinds"].values(), strict=True))
        result |= {"dtype": "float32", "documents": pictures, "questions": questions}
        found[f"{title}, with model-labelled questions"] = card_result(model, result, {"f1": "Questions right, %"})
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", nargs="+", choices=TITLES, default=list(TITLES))
    for name in parser.parse_args().checkpoints:
        model = PicCompressorModel.from_pretrained(harness.SHIPPED / name, dtype="bfloat16")
        model.record = {**current_record(model), "results": results(model, TITLES[name]), "limits": LIMITS[name]}
        save_card(model, model.name_or_path)


if __name__ == "__main__":
    main()
