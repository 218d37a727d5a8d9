"""`pic-compressor inspect`"""

from _brillm_pic.terminal import say, show
from pic_compressor.model.hub.saving import check_replaceable
from pic_compressor.similarity import statistics
from pic_compressor.tasks.inspection import PICTURE, describe, draw, inspect, is_inspection
from pic_compressor.tasks.regions import draw_regions, find_regions

from .inputs import load_model, read_source
from .options import InspectOptions

PUBLISHED = {  # arXiv 2602.13980, for embeddings in the plain form
    "PIC": {"mean": 0.370, "below_0": 0.041, "above_0.8": 0.029},
    "PCC": {"mean": 0.265, "below_0": 0.123, "above_0.8": 0.087},
}


def run(options: InspectOptions) -> None:
    if not options.output.lower().endswith((".png", ".svg")):
        raise ValueError(f"The picture's name must end in .png or .svg, and {options.output} does not.")
    check_replaceable(options.output, PICTURE, is_inspection)
    text = read_source(options.file, "Slots are compared with their text")
    model = load_model(options, [text])
    if not isinstance(text, str):
        draw_regions(find_regions(model, text, options.ratio), options.output)
        return say(f"The regions that are kept are in {options.output}.")
    found = inspect(model, text, options.ratio)
    for number, own in enumerate(found.slot_texts):
        show(f"{number:4} {own!r}")
    show(f"\nRebuilt from the memory{f', after {found.cue!r}' if found.cue else ''}:\n{found.rebuilt.strip()}\n")
    show(f"Cosines between slots: {describe(statistics(found.between))}")
    for name, values in PUBLISHED.items():
        show(f"Published for {name}:     {describe(values)}")
    draw(found, options.output)
    say(f"The pictures are in {options.output}.")
