"""The `pic-compressor` command.

It stands outside `pic_compressor`, whose import loads torch and transformers, so that `--help` answers at once.
"""
