"""`pic-compressor compress`"""

import sys
from pathlib import Path

from pic_compressor import Memory
from pic_compressor.model.memory import MEMORY_VERSION

from .inputs import check_replaceable, compress_inputs, load_model, read_inputs
from .options import CompressOptions


def run(options: CompressOptions) -> None:
    if options.output is None and (len(options.files) > 1 or options.files == ["-"]):
        raise ValueError("Name the memory file with --output.")
    output = Path(options.output or f"{options.files[0]}.memory")
    if output.suffix != ".memory":
        check_replaceable(output, "memory", MEMORY_VERSION)
    inputs = read_inputs(options.files)
    memory = Memory.join(compress_inputs(load_model(options), inputs, options.ratio, options.slots))
    memory.save(output)
    size = f"{len(memory):,} slots, {memory.nbytes / 1e6:.2f} MB"
    print(f"{output}: {memory.num_tokens:,} tokens in {size}", file=sys.stderr)
