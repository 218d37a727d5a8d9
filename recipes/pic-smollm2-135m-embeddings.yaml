# The embeddings checkpoint. Train the two prompt recipes first, or pass --prompt_from kv for the shipped prompt.
# It also takes local data, as --text_data, --chat_data and --rarity_data: docs/pic-training.md lists it.
base: HuggingFaceTB/SmolLM2-135M-Instruct
base_revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
carrier: embeddings
salience: learned
objective: qa
data: rajpurkar/squad
data_name: the SQuAD v1.1 training set (Rajpurkar et al. 2016; written by crowdworkers on Wikipedia text), with distillation on English Wikipedia articles and Schema-Guided Dialogue (Rastogi et al. 2020; worded by crowdworkers)
data_license: CC BY-SA 4.0
prompt_from: runs/pic-smollm2-135m-prompt-2
ratios: [4, 4, 4, 4, 4, 4, 4, 2, 8]
group_sizes: [1, 1, 1, 1, 1, 1, 1, 1, 1, 3]
min_reach: 0.6
extra_share: 0.025
max_steps: 700
warmup_steps: 15
learning_rate: 4.0e-4
eval_size: 0
half_weights: true
output_dir: runs/pic-smollm2-135m-embeddings
