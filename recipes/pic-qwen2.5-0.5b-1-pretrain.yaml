# The paper's first stage: 0.5 TR + 0.5 TC in its plain form, on a GPU. Give it --data.
base: Qwen/Qwen2.5-0.5B
carrier: embeddings
form: plain
objective: pretrain
ratios: [16]
group_sizes: [1]
learning_rate: 1.0e-4
per_device_train_batch_size: 16
gradient_accumulation_steps: 4
warmup_steps: 1000
max_grad_norm: 1.0
dtype: float32
fp16: true
activation_checkpointing: true
save_steps: 500
output_dir: runs/pic-qwen2.5-0.5b-1-pretrain
