"""`pic-compressor summarize`"""

from pic_compressor import summarize

from .inputs import load_model, read_inputs
from .options import SummarizeOptions


def run(options: SummarizeOptions) -> None:
    (text,) = read_inputs([options.file])
    if not isinstance(text, str):
        raise ValueError(f"{options.file} is a saved memory. Sections are cut from the text, so give that.")
    read = "text" if options.uncompressed else "memory"
    summary = summarize(load_model(options), text, options.max_new_tokens, options.section_tokens, read, options.ratio)
    for section in summary.sections if options.sections else ():
        print(f"[characters {section.start} to {section.end}] {section.text}\n")
    print(summary.text)
