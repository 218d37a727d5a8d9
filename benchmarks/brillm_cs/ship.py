"""Makes a finished run the package's default checkpoint."""

import argparse
import shutil
from pathlib import Path

from modeling_brillm_cs import DEFAULT_CHECKPOINT, BrillmCsForCausalLM
from modeling_brillm_cs.card import write_card

# The package is the code, so the run's copy of it stays behind.
FILES = ("config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the output_dir of brillm-cs train")
    run, folder = parser.parse_args().run, Path(DEFAULT_CHECKPOINT)
    folder.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        shutil.copyfile(run / name, folder / name)
    write_card(BrillmCsForCausalLM.from_pretrained(folder), folder, f"brillm-cs-{folder.name}", shipped=True)
