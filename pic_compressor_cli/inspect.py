"""`pic-compressor inspect`"""

from pic_compressor.tasks.inspection import describe, draw, inspect, statistics

from .inputs import load_model, read_source, say
from .options import InspectOptions

PUBLISHED = {  # arXiv 2602.13980, for embeddings in the plain form
    "PIC": {"mean": 0.370, "below_0": 0.041, "above_0.8": 0.029},
    "PCC": {"mean": 0.265, "below_0": 0.123, "above_0.8": 0.087},
}


def run(options: InspectOptions) -> None:
    if not options.output.lower().endswith((".png", ".svg")):
        raise ValueError(f"The picture's name must end in .png or .svg, and {options.output} does not.")
    text = read_source(options.file, "Slots are compared with their text")
    found = inspect(load_model(options), text, options.ratio)
    for number, own in enumerate(found.slot_texts):
        print(f"{number:4} {own!r}")
    print(f"\nRebuilt from the memory{f', after {found.cue!r}' if found.cue else ''}:\n{found.rebuilt.strip()}\n")
    print(f"Cosines between slots: {describe(statistics(found.between))}")
    for name, values in PUBLISHED.items():
        print(f"Published for {name}:     {describe(values)}")
    draw(found, options.output)
    say(f"The pictures are in {options.output}.")
