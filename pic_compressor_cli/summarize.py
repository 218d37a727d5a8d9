"""`pic-compressor summarize`"""

from _brillm_pic.terminal import say, show
from pic_compressor import summarize

from .inputs import load_model, read_source
from .options import SummarizeOptions


def run(options: SummarizeOptions) -> None:
    text = read_source(options.file, "Sections are cut from the text")
    if not isinstance(text, str):
        raise ValueError(f"{options.file} is an image, and has no sections. Use ask, with an --instruction.")
    read = "text" if options.uncompressed else "memory"
    summary = summarize(load_model(options), text, options.max_new_tokens, options.section_tokens, read, options.ratio)
    for section in summary.sections if options.sections else ():
        show(f"[characters {section.start} to {section.end}{', cut' * section.is_cut}] {section.text}\n")
    show(summary.text)
    if summary.is_cut:
        say("(Cut short: this summary, or that of a section, reached --max_new_tokens.)")
