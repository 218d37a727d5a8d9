"""`pic-compressor evaluate`, with LLMLingua-2 at the same budget beside the controls."""

import argparse
import json
from pathlib import Path

from transformers import AutoModel

import pic_compressor
from pic_compressor.data import load_passages
from pic_compressor.evaluation import default_cache, evaluate_answers, join_passages, sample_passages
from pic_compressor.model.hub.card_tables import table
from pic_compressor.model.hub.checkpoints import save_card

from .llmlingua import LlmLingua


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="google/xquad:xquad.en", help="a file or a Hub dataset id")
    parser.add_argument("--split", default="validation")
    parser.add_argument("--model", default=pic_compressor.DEFAULT_CHECKPOINT)
    parser.add_argument("--ratio", type=float, default=4)
    parser.add_argument("--join", type=int, default=1, help="passages in each document")
    parser.add_argument("--questions", type=int, help="use this many fixed questions (default: all)")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--add_to_card", help="the title under which the checkpoint's card shows the results")
    options = parser.parse_args()

    passages = join_passages(load_passages(options.data, options.split), options.join)
    if options.questions:
        passages = sample_passages(passages, options.questions)
    model = AutoModel.from_pretrained(options.model)
    peer = LlmLingua(model.layout.ids, options.ratio)
    result = evaluate_answers(model, passages, options.ratio, default_cache(), peers={"LLMLingua-2": peer})
    print(table(result))
    if options.json:
        options.json.write_text(json.dumps(result, indent=1) + "\n")
    if options.add_to_card:
        model.record_result(options.add_to_card, result)
        save_card(model, options.model)


if __name__ == "__main__":
    main()
