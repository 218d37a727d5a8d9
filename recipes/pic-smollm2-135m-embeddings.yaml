# The embeddings checkpoint. Train the prompt recipes first: both checkpoints read through one prompt, and share controls.
# Token rarity was also counted on 2,128 English Wikipedia articles: give such text as --rarity_data.
base: HuggingFaceTB/SmolLM2-135M-Instruct
base_revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
carrier: embeddings
objective: qa
data: rajpurkar/squad
data_name: the SQuAD v1.1 training set (Rajpurkar et al. 2016; written by crowdworkers on Wikipedia text), with English Wikipedia articles for the token counts
data_license: CC BY-SA 4.0
prompt_from: runs/pic-smollm2-135m-prompt-2
ratios: [4]
group_sizes: [1, 1, 1, 1, 1, 1, 1, 1, 1, 3]
max_steps: 100
learning_rate: 1.2e-3
dtype: bfloat16
bf16: true
half_weights: true
output_dir: runs/pic-smollm2-135m-embeddings
