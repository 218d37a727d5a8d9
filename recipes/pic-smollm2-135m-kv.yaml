# The default checkpoint, first stage. Train the two prompt recipes first, or pass --prompt_from embeddings for the shipped prompt.
# It also takes local data, as --text_data, --chat_data and --rarity_data: docs/pic-training.md lists it.
base: HuggingFaceTB/SmolLM2-135M-Instruct
base_revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
carrier: kv
calibrate: false
objective: qa
data: rajpurkar/squad
data_name: the SQuAD v1.1 training set (Rajpurkar et al. 2016; written by crowdworkers on Wikipedia text), with distillation on English Wikipedia articles, four public-domain books from Standard Ebooks, and Schema-Guided Dialogue (Rastogi et al. 2020; worded by crowdworkers)
data_license: CC BY-SA 4.0; the books are in the US public domain
prompt_from: runs/pic-smollm2-135m-prompt-2
ratios: [4, 4, 4, 4, 4, 8, 16, 16, 16, 32, 64]
group_sizes: [1, 1, 1, 1, 1, 1, 3, 5, 5]
extra_share: 0.07
max_steps: 1000
per_device_train_batch_size: 1
warmup_steps: 10
learning_rate: 1.0e-3
eval_size: 0
half_weights: true
output_dir: runs/pic-smollm2-135m-kv
