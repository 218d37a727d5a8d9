"""`pic-compressor ask`"""

from pic_compressor.blocks import count_slots
from pic_compressor.window import check_sizes

from .inputs import load_model, read_inputs
from .options import AskOptions


def run(options: AskOptions) -> None:
    context = read_inputs(options)
    model = load_model(options)
    if not options.uncompressed:
        # Refuse before compressing, which for a book takes minutes.
        ratio = model.config.ratio if options.ratio is None else options.ratio
        sizes = [
            (count_slots(tokens := len(model.source_layout.ids(item)), ratio, options.slots), tokens)
            if isinstance(item, str)
            else (len(item), item.num_tokens)
            for item in context
        ]
        tree = model.question_tree([options.question], options.instruction)
        reserved = len(model.layout.sink + tree.stem + tree.branches[0]) + options.max_new_tokens
        check_sizes(model.window, sizes, reserved)
        context = [model.compress(x, options.ratio, options.slots) if isinstance(x, str) else x for x in context]
    print(model.ask(options.question, context, options.max_new_tokens, options.instruction))
