"""Makes a finished run the package's checkpoint for its language."""

import argparse
import shutil
from pathlib import Path

import modeling_brillm_cs
from modeling_brillm_cs import BrillmCsForCausalLM
from modeling_brillm_cs.card import write_card

NAMES = {"zh": "DEFAULT_CHECKPOINT", "en": "ENGLISH_CHECKPOINT"}
# The package is the code, so the run's copy of it stays behind.
FILES = ("config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the output_dir of brillm-cs train")
    run = parser.parse_args().run
    model = BrillmCsForCausalLM.from_pretrained(run)
    constant = NAMES[model.config.run["data"]["language"]]
    folder = Path(getattr(modeling_brillm_cs, constant))
    folder.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        shutil.copyfile(run / name, folder / name)
    write_card(model, folder, f"brillm-cs-{folder.name}", shipped=constant)
