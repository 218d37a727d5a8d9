# The 360M checkpoint: calibrated on text that the decoder writes, then distilled without labels.
# Give it English Wikipedia articles as --data, and those again as --text_data.
init_from: HuggingFaceTB/SmolLM2-360M-Instruct
dtype: bfloat16
objective: quiz
data_name: English Wikipedia articles, with random strings planted in them and questions made by rule
data_license: CC BY-SA 3.0
planted: 0.35
ratios: [4, 4, 16, 16, 8]
group_sizes: [1, 1, 1, 1, 1, 2, 3]
extra_share: 0.25
max_steps: 300
per_device_train_batch_size: 1
warmup_steps: 10
learning_rate: 6.0e-4
max_grad_norm: 0.05
eval_size: 0
half_weights: true
output_dir: runs/pic-smollm2-360m
