"""Makes a finished run one of the package's checkpoints. The package is the code, so the run's copy stays behind."""

import argparse
import json
import shutil
from pathlib import Path

from pic_compressor.model.answer_adapter import FOLDER as ADAPTER_FOLDER
from pic_compressor_cli.inputs import SHIPPED

FILES = ("config.json", "model.safetensors", "run.json", "README.md")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder that its recipe wrote")
    parser.add_argument("name", choices=SHIPPED)
    parser.add_argument("--context_slots", type=int, help="in place of those that it was trained with")
    options = parser.parse_args()
    folder = Path(SHIPPED[options.name])
    folder.mkdir(exist_ok=True)
    for name in FILES:
        shutil.copyfile(options.run / name, folder / name)
    if options.context_slots is not None:
        config = json.loads((folder / "config.json").read_bytes()) | {"context_slots": options.context_slots}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    if (options.run / ADAPTER_FOLDER).exists():
        shutil.copytree(options.run / ADAPTER_FOLDER, folder / ADAPTER_FOLDER, dirs_exist_ok=True)
