# The default checkpoint, second stage: mostly distillation. It takes the first stage's --text_data and --chat_data.
init_from: runs/pic-smollm2-135m-kv
objective: qa
data: rajpurkar/squad
data_name: the SQuAD v1.1 training set (Rajpurkar et al. 2016; written by crowdworkers on Wikipedia text), with distillation on its passages and questions, English Wikipedia articles, four public-domain books from Standard Ebooks, and Schema-Guided Dialogue (Rastogi et al. 2020; worded by crowdworkers)
data_license: CC BY-SA 4.0; the books are in the US public domain
ratios: [4, 2, 4, 4, 4, 4, 8, 16, 16, 16, 32, 64]
group_sizes: [1, 1, 1, 1, 1, 1, 2, 3, 5]
extra_group_sizes: [1, 1, 1, 1, 1, 2, 2, 4]
extra_share: 0.55
replies: 1
max_steps: 900
per_device_train_batch_size: 1
warmup_steps: 10
learning_rate: 6.0e-4
# An answer's gradient is many times a distilled example's. Clipped this low, every example counts the same.
max_grad_norm: 0.05
seed: 1
eval_size: 0
half_weights: true
output_dir: runs/pic-smollm2-135m-kv-distill
