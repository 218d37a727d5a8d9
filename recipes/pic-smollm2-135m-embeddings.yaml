# The embeddings checkpoint. Train the two prompt recipes first, or pass --prompt_from kv for the shipped prompt.
# Token rarity was also counted on 2,128 English Wikipedia articles: give such text as --rarity_data.
base: HuggingFaceTB/SmolLM2-135M-Instruct
base_revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
carrier: embeddings
salience: learned
objective: qa
data: rajpurkar/squad
data_name: the SQuAD v1.1 training set (Rajpurkar et al. 2016; written by crowdworkers on Wikipedia text), with English Wikipedia articles for the token counts
data_license: CC BY-SA 4.0
prompt_from: runs/pic-smollm2-135m-prompt-2
ratios: [4]
group_sizes: [1]
max_steps: 80
per_device_train_batch_size: 3
warmup_steps: 8
learning_rate: 1.0e-4
eval_size: 0
half_weights: true
output_dir: runs/pic-smollm2-135m-embeddings
