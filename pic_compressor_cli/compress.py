"""`pic-compressor compress`"""

from _brillm_pic.terminal import say
from pic_compressor import Memory
from pic_compressor.model.memory.tensor_file import check_destination

from .inputs import compress_inputs, load_model, read_inputs
from .options import CompressOptions


def run(options: CompressOptions) -> None:
    if options.output is None and (len(options.files) > 1 or options.files == ["-"]):
        raise ValueError("Name the memory file with --output.")
    output = options.output or f"{options.files[0]}.memory"
    check_destination(output, "memory")
    inputs = read_inputs(options.files)
    model = load_model(options, inputs)
    memory = Memory.join(compress_inputs(model, inputs, options.ratio, options.slots, options.even))
    memory = memory.quantize(options.bits) if options.bits else memory
    memory.save(output)
    size = f"{len(memory):,} slots, {memory.nbytes / 1e6:.2f} MB"
    say(f"{output}: {memory.num_tokens:,} tokens in {size}")
