# The embeddings checkpoint, second stage: rebuild and continue texts of 32 tokens, where rebuilding starts soonest.
# It also took English Wikipedia articles: give such text as --text_data.
init_from: runs/pic-smollm2-135m-embeddings
segment_size: 32
objective: mixed
shares: [0, 0, 0, 1]
data: rajpurkar/squad
data_name: English Wikipedia articles
data_license: CC BY-SA 4.0
ratios: [4]
group_sizes: [1]
max_steps: 60
per_device_train_batch_size: 8
warmup_steps: 4
learning_rate: 6.0e-4
adam_beta2: 0.98
logging_steps: 5
eval_size: 0
half_weights: true
output_dir: runs/pic-smollm2-135m-embeddings-2-short
