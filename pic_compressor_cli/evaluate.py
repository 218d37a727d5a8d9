"""`pic-compressor evaluate`"""

import json
from pathlib import Path

from pic_compressor.evaluation import (
    default_cache,
    evaluate_answers,
    evaluate_divergence,
    join_passages,
    sample_passages,
)
from pic_compressor.model.results import table

from . import sources
from .inputs import load_model
from .options import EvaluateOptions


def run(options: EvaluateOptions) -> None:
    if options.add_to_card and not Path(options.model).is_dir():
        raise ValueError("--add_to_card needs a folder as --model.")
    if options.metric == "divergence":
        texts = sources.texts(options, "validation")
    else:
        passages = join_passages(sources.passages(options, "validation"), options.join)
        if options.questions is not None:
            passages = sample_passages(passages, options.questions)
    model = load_model(options)
    ratio = model.config.ratio if options.ratio is None else options.ratio
    if options.metric == "divergence":
        result = evaluate_divergence(model, texts, ratio)
    else:
        result = evaluate_answers(model, passages, ratio, options.cache or default_cache(), options.max_new_tokens)
    print(table(result))
    if options.json:
        Path(options.json).parent.mkdir(parents=True, exist_ok=True)
        Path(options.json).write_text(json.dumps(result, indent=1) + "\n")
    if options.add_to_card:
        model.record_result(options.add_to_card, result)
        model.save_card(options.model)
