# Sized for one 24 GB GPU, by calculation: the frozen weights take 15.2 GB, once. Give it --data.
base: Qwen/Qwen2.5-7B-Instruct
carrier: kv
objective: distill
ratios: [4, 4, 8, 16]
group_sizes: [1, 1, 2, 4]
learning_rate: 2.0e-4
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
max_steps: 2000
dtype: bfloat16
bf16: true
activation_checkpointing: true
save_steps: 200
output_dir: runs/pic-qwen2.5-7b-24gb
