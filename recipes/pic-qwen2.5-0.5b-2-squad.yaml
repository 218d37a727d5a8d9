# The paper's second stage: question answering, from the first stage's checkpoint.
init_from: runs/pic-qwen2.5-0.5b-1-pretrain
objective: qa
data: rajpurkar/squad
data_license: CC BY-SA 4.0
ratios: [16]
group_sizes: [1]
learning_rate: 1.0e-4
per_device_train_batch_size: 16
gradient_accumulation_steps: 2
num_train_epochs: 5
warmup_steps: 1000
max_grad_norm: 1.0
dtype: float32
fp16: true
activation_checkpointing: true
save_steps: 500
output_dir: runs/pic-qwen2.5-0.5b-2-squad
