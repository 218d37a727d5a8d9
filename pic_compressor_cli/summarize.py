"""`pic-compressor summarize`"""

from pic_compressor import summarize

from .inputs import load_model, read_source
from .options import SummarizeOptions
from .terminal import show


def run(options: SummarizeOptions) -> None:
    text = read_source(options.file, "Sections are cut from the text")
    if not isinstance(text, str):
        raise ValueError(f"{options.file} is an image, and has no sections. Use ask, with an --instruction.")
    read = "text" if options.uncompressed else "memory"
    summary = summarize(load_model(options), text, options.max_new_tokens, options.section_tokens, read, options.ratio)
    for section in summary.sections if options.sections else ():
        show(f"[characters {section.start} to {section.end}] {section.text}\n")
    show(summary.text)
