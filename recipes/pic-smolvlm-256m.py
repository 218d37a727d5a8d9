"""The image checkpoint: a calibration, then distillation from the decoder reading whole images. It resumes if stopped.

    python recipes/pic-smolvlm-256m.py PHOTOS TEXT

PHOTOS is a folder. The shipped checkpoint took these from OpenCV 4.6's samples/data: aero1, aloeL, baboon, basketball1,
box_in_scene, building, butterfly, fruits, graf1, home, leuvenA, messi5, rubberwhale1, smarties, squirrel_cls and stuff.
TEXT is a file or Hub dataset on which to calibrate for text. It took English Wikipedia articles.
"""

import sys
from pathlib import Path

from PIL import Image
from transformers import TrainingArguments

from _brillm_pic.runs import last_whole_checkpoint
from pic_compressor import PicCompressorModel, training
from pic_compressor.calibration.drawings import draw
from pic_compressor.data import load_texts
from pic_compressor.model.hub.card import round_weights

BASE, REVISION = "HuggingFaceTB/SmolVLM-256M-Instruct", "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
RUN, FEATURES = "runs/pic-smolvlm-256m", "runs/features"
DRAWINGS, CALIBRATED_EACH = 30, 4

photos, drawings = [Image.open(path) for path in sorted(Path(sys.argv[1]).iterdir())], draw(DRAWINGS)
untrained = PicCompressorModel.config_class(base_model=BASE, base_revision=REVISION)
model = PicCompressorModel(untrained, dtype="bfloat16")
pictures = training.look_at(model, [own.image for own in drawings] + photos, FEATURES)
data = [*load_texts(sys.argv[2]), *pictures[::CALIBRATED_EACH]]
model = PicCompressorModel.from_decoder(BASE, data, revision=REVISION, dtype="bfloat16")
model.save_pretrained(f"{RUN}-calibrated")

questions = [own.questions for own in drawings] + [[] for _ in photos]
examples = training.picture_examples(model, pictures, questions, training.Mix([8, 16, 32, 32]), each=5)
args = TrainingArguments(
    RUN,
    num_train_epochs=1,
    per_device_train_batch_size=1,
    learning_rate=5e-4,
    warmup_steps=8,
    adam_beta2=0.99,
    logging_steps=10,
    save_steps=50,
    save_total_limit=1,
    use_cpu=model.device.type == "cpu",
)
facts = {
    "data": f"{DRAWINGS} drawn receipts, charts and pages, and {len(photos)} photographs from OpenCV's samples, "
    "with the decoder's own replies",
    "data_license": "Apache-2.0, as OpenCV is distributed",
    "objective": "distill",
    "ratios": [8, 16, 32, 32],
    "origin": {"data": [picture.digest for picture in pictures]},
}
trainer = training.PicTrainer(model, args, facts, train_dataset=examples)
trainer.train(resume_from_checkpoint=last_whole_checkpoint(RUN))
round_weights(model)
model.eval().save_pretrained(RUN)
