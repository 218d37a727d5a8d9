"""`pic-compressor evaluate`"""

import json
from pathlib import Path

from _brillm_pic.terminal import show
from pic_compressor.evaluation import (
    default_cache,
    evaluate_answers,
    evaluate_divergence,
    join_passages,
    sample_passages,
)
from pic_compressor.evaluation.answers import check_cache
from pic_compressor.model.hub.card import CARD_NAME, RECORD_NAME
from pic_compressor.model.hub.card_tables import table
from pic_compressor.model.hub.checkpoint_folder import check_names, read_json
from pic_compressor.model.hub.checkpoints import save_card
from pic_compressor.model.hub.saving import check_replaceable, replacing

from . import sources
from .inputs import load_model
from .options import EvaluateOptions

RESULT = "an evaluation's result"


def run(options: EvaluateOptions) -> None:
    check_outputs(options)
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
        cache = Path(options.cache or default_cache())
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.touch(mode=0o600)  # answers quote the data
        result = evaluate_answers(model, passages, ratio, cache, options.max_new_tokens)
    show(table(result))
    if options.json:
        with replacing(options.json, RESULT, is_result) as draft:
            draft.write_text(json.dumps(result, indent=1) + "\n")
    if options.add_to_card:
        model.record_result(options.add_to_card, result)
        save_card(model, options.model)


def check_outputs(options: EvaluateOptions) -> None:
    if options.add_to_card:
        if not Path(options.model).is_dir():
            raise ValueError("--add_to_card needs a folder as --model.")
        check_names(Path(options.model), [CARD_NAME, RECORD_NAME])
    if options.json:
        check_replaceable(options.json, RESULT, is_result)
    if options.cache:
        check_cache(options.cache)
    if options.json and options.cache and Path(options.json).resolve() == Path(options.cache).resolve():
        raise ValueError("--json and --cache name the same file.")


def is_result(path: Path) -> bool:
    return read_json(path).keys() >= {"carrier", "ratio", "documents", "conditions"}
