# The embeddings checkpoint, first stage. Train the two prompt recipes before it, or pass --prompt_from kv.
# It also took 2,128 English Wikipedia articles: give such text as --text_data and --rarity_data.
# On GPUs, start it with torchrun, and raise --max_steps and --per_device_train_batch_size: see docs/pic-training.md.
base: HuggingFaceTB/SmolLM2-135M-Instruct
base_revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
carrier: embeddings
salience: learned
objective: mixed
shares: [19, 0, 1, 0]
data: rajpurkar/squad
data_name: the SQuAD v1.1 training set (Rajpurkar et al. 2016; written by crowdworkers on Wikipedia text), with English Wikipedia articles
data_license: CC BY-SA 4.0
prompt_from: runs/pic-smollm2-135m-prompt-2
ratios: [4, 4, 4, 4, 4, 4, 4, 4, 8, 16]
group_sizes: [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2]
dtype: bfloat16
max_steps: 950
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
warmup_steps: 10
learning_rate: 1.0e-3
adam_beta2: 0.98
save_steps: 50
save_total_limit: 100
eval_size: 0
half_weights: true
output_dir: runs/pic-smollm2-135m-embeddings
