# The task prompt of both shipped checkpoints, now with its lead into the answer.
init_from: runs/pic-smollm2-135m-prompt-1
objective: prompt
data: rajpurkar/squad
data_name: the SQuAD v1.1 training set (Rajpurkar et al. 2016; written by crowdworkers on Wikipedia text)
data_license: CC BY-SA 4.0
prompt_steps: 90
seed: 1
dtype: bfloat16
bf16: true
half_weights: true
output_dir: runs/pic-smollm2-135m-prompt-2
