"""The 1.7B checkpoint: a calibration alone. Untrained adapters and corrections do nothing, so they are kept small."""

from pic_compressor import PicCompressorModel

model = PicCompressorModel.from_decoder(
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    revision="31b70e2e869a7173562077fd711b654946d38674",
    dtype="bfloat16",
    compressor_layers=1,
    lora_rank=4,
    correction_rank=4,
)
model.save_pretrained("runs/pic-smollm2-1.7b")
