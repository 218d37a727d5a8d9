# The default checkpoint, third stage: segments that see the memory before them, long texts, and planted strings.
# It takes the first stage's --text_data and --chat_data.
init_from: runs/pic-smollm2-135m-kv-distill
context_slots: 128
objective: qa
data: rajpurkar/squad
data_name: the SQuAD v1.1 training set (Rajpurkar et al. 2016; written by crowdworkers on Wikipedia text) with random strings planted in it, and distillation on the earlier stage's data
data_license: CC BY-SA 4.0; the books are in the US public domain
planted: 0.4
ratios: [4, 4, 4, 4, 4, 4, 4, 8, 16, 16, 32]
group_sizes: [1, 1, 1, 1, 1, 1, 1, 2, 2, 3, 5, 10, 20]
extra_group_sizes: [1, 1, 2]
extra_share: 0.08
replies: 1
max_steps: 320
per_device_train_batch_size: 1
warmup_steps: 10
learning_rate: 6.0e-4
max_grad_norm: 0.05
seed: 2
eval_size: 0
half_weights: true
output_dir: runs/pic-smollm2-135m-kv-long
