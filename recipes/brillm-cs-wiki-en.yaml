# The shipped English checkpoint. docs/brillm-cs-results.md describes the data.
#   brillm-cs train --recipe recipes/brillm-cs-wiki-en.yaml --data TRAIN --eval_data VALIDATION --output_dir brillm-cs-wiki-en
hidden_size: 64
signal_size: 256
memory_size: 256
recent_steps: 3
energy_scale: 1.0
shared_learning_rate: 0.004
weight_decay: 0.05
bf16: true  # On a CPU without bfloat16 instructions, false is faster.
num_train_epochs: 3
edge_rank: 12
max_edges: 8000
signal_dropout: 0.08
edge_weight_decay: 1.0
quantize: true
count_sketch_bytes: 1600000
data_name: English Wikipedia articles, written by its contributors
data_license: CC BY-SA 3.0
model_license: cc-by-sa-3.0
language: en
example_prompt: The city is
