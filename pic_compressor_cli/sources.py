"""Loads the data that the options name."""

from pic_compressor.data import Passage, load_passages, load_texts

from .options import DataOptions


def source(options: DataOptions) -> str:
    if options.data is None:
        raise ValueError("Name the data with --data.")
    return options.data


def passages(options: DataOptions, default_split: str) -> list[Passage]:
    columns = options.context_column, options.question_column, options.answers_column
    return load_passages(source(options), options.split or default_split, *columns)


def texts(options: DataOptions, default_split: str) -> list[str]:
    return load_texts(source(options), options.split or default_split, options.text_column)
