"""Upload a checkpoint with its code and card, after `hf auth login`: python examples/push.py USER/REPOSITORY"""

import argparse

from transformers import AutoModel

import pic_compressor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("repository")
parser.add_argument("--model", default=pic_compressor.DEFAULT_CHECKPOINT)
parser.add_argument("--base_hub_id", help="needed where the checkpoint's base is a local folder")
options = parser.parse_args()

model = AutoModel.from_pretrained(options.model)
print(model.push_to_hub(options.repository, base_hub_id=options.base_hub_id, private=True))
