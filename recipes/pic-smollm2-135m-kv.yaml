# The default checkpoint, from the warm-up's. It adds the prompt's lead, and sees more single passages.
init_from: runs/pic-smollm2-135m-kv-warmup
objective: qa
data: rajpurkar/squad
data_name: the SQuAD v1.1 training set (Rajpurkar et al. 2016; written by crowdworkers on Wikipedia text)
data_license: CC BY-SA 4.0
prompt_steps: 90
ratios: [4]
group_sizes: [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 3, 5, 5]
max_steps: 440
learning_rate: 1.0e-3
seed: 1
dtype: bfloat16
bf16: true
half_weights: true
output_dir: runs/pic-smollm2-135m-kv
