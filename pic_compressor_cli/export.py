"""`pic-compressor export`"""

import shlex
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from _brillm_pic.terminal import say
from pic_compressor import PicCompressorModel, prompt_embeds
from pic_compressor.integrations.engines import exporting
from pic_compressor.integrations.engines.cells import Cells
from pic_compressor.integrations.engines.fleet import Fleet
from pic_compressor.integrations.engines.trial import Trial
from pic_compressor.model.export import split_prompt
from pic_compressor.model.memory.tensor_file import check_destination, write_tensors

from .inputs import compress_inputs, load_model, read_inputs
from .options import ExportOptions

PROMPT_VERSION = 1
GAP = "\n\n"  # between the memories and the question


def run(options: ExportOptions) -> None:
    if not options.question.strip():
        raise ValueError("The question is empty.")
    if options.to == "embeddings":
        _export_embeddings(options, options.output or "prompt.safetensors")
    elif options.to == "mlx":
        _export_prompt_cache(options, options.output or "prompt.safetensors")
    else:
        _export_request(options, options.output or "request.json")


def _export_embeddings(options: ExportOptions, output: str) -> None:
    check_destination(output, "prompt")
    options = replace(options, model="embeddings") if options.model == "auto" else options
    inputs, model = read_inputs(options.files), load_model(options)
    if model.config.carrier != "embeddings":
        raise ValueError(
            f"{options.model} writes kv memories, which are no input embeddings. "
            "Try --model embeddings, or name an engine with --to."
        )
    tensor = prompt_embeds(model, options.question, compress_inputs(model, inputs, options.ratio), options.instruction)
    write_tensors(output, "prompt", PROMPT_VERSION, ({"prompt_embeds": tensor}, {"decoder": model.decoder_name}))
    say(f"{output}: prompt_embeds of {len(tensor):,} positions, for {model.decoder_name}")


def _export_request(options: ExportOptions, output: str) -> None:
    if len(options.engine_url) > 1:
        raise ValueError("export takes one --engine-url. Replicas that are started alike all read what it writes.")
    exporting.check_destination(output)
    inputs = read_inputs(options.files)
    model, folder = load_model(options, inputs), Path(options.engine_folder)
    fleet = Fleet(model, options.to, options.engine_url, folder, options.engine_key, options.engine_timeout)
    (replica,) = fleet.replicas
    replica.connect()
    prefix = exporting.export_request(replica, _chat(model, inputs, options), options.max_new_tokens, output)
    say(f"{prefix.path}: {prefix.length:,} positions, for {model.decoder_name}")
    say(f"{output}: the request. Send it with:")
    for path in replica.request_paths:
        say("  " + shlex.join(["curl", "-H", "Content-Type: application/json", "-d", f"@{output}", replica.url + path]))
    if options.to == "llama.cpp":
        say(f"If the reply's timings.cache_n is below {prefix.length}, the slot was lost and the answer is invented.")


def _export_prompt_cache(options: ExportOptions, output: str) -> None:
    if find_spec("mlx_lm") is None or find_spec("mlx") is None:
        raise ValueError("export --to mlx needs more packages: pip install 'brillm-pic[mlx]'")
    from pic_compressor.integrations.engines import mlx

    mlx.check_destination(output)
    inputs = read_inputs(options.files)
    model = load_model(options, inputs)
    engine = mlx.Mlx(options.mlx_model or model.decoder.name_or_path, Trial(model.reader))
    parts, _ = split_prompt(model.reader, model.layout.chat(_chat(model, inputs, options), add_generation_prompt=True))
    gap = model.layout.ids(GAP + "A")[:-1]  # as it is split before a word. mlx_lm adds the question
    cells = Cells.of(model.reader, [*parts, gap])
    engine.write(output, cells)
    say(f"{output}: a prompt cache of {len(cells):,} positions, for {engine.name}. Ask it with:")
    say("  " + shlex.join(["mlx_lm.generate", "--prompt-cache-file", output, "--prompt", _question(options)]))


def _chat(model: PicCompressorModel, inputs: list[Any], options: ExportOptions) -> list[dict[str, Any]]:
    memories = compress_inputs(model, inputs, options.ratio, even=True)
    return [{"role": "user", "content": [*memories, GAP + _question(options)]}]


def _question(options: ExportOptions) -> str:
    return "\n".join(filter(None, [options.instruction, options.question.strip()]))
