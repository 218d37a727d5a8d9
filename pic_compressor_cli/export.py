"""`pic-compressor export`"""

from _brillm_pic.terminal import say
from pic_compressor import prompt_embeds
from pic_compressor.model.memory.tensor_file import check_destination, write_tensors

from .inputs import compress_inputs, load_model, read_inputs
from .options import ExportOptions

PROMPT_VERSION = 1


def run(options: ExportOptions) -> None:
    check_destination(options.output, "prompt")
    inputs, model = read_inputs(options.files), load_model(options)
    if model.config.carrier != "embeddings":
        raise ValueError(f"{options.model} writes kv memories, which are no input embeddings. Try --model embeddings.")
    tensor = prompt_embeds(model, options.question, compress_inputs(model, inputs, options.ratio), options.instruction)
    write_tensors(
        options.output, "prompt", PROMPT_VERSION, ({"prompt_embeds": tensor}, {"decoder": model.decoder_name})
    )
    say(f"{options.output}: prompt_embeds of {len(tensor):,} positions, for {model.decoder_name}")
