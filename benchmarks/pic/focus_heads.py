"""Finds the focus heads of the shipped checkpoints, and writes them into their configs."""

import argparse
import json
from pathlib import Path

import pic_compressor
from pic_compressor.data import load_texts
from pic_compressor.training import find_focus_heads

from . import harness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="unlabelled text; the shipped heads had English Wikipedia")
    texts = load_texts(parser.parse_args().data)
    for model in harness.both_carriers(pic_compressor.DEFAULT_CHECKPOINT).values():
        path = Path(model.name_or_path, "config.json")
        config = harness.load(path) | {"focus_heads": find_focus_heads(model, texts)}
        path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        print(f"{path}: {config['focus_heads']}")


if __name__ == "__main__":
    main()
