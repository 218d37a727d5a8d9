# The shipped Chinese checkpoint. docs/brillm-cs-results.md describes the data.
#   brillm-cs train --recipe recipes/brillm-cs-wiki-zh.yaml --data TRAIN --eval_data VALIDATION --output_dir brillm-cs-wiki-zh
hidden_size: 64
signal_size: 256
memory_size: 256
recent_steps: 3
energy_scale: 1.0
shared_learning_rate: 0.004
weight_decay: 0.05
bf16: true  # On a CPU without bfloat16 instructions, false is faster.
num_train_epochs: 3.5
edge_rank: 6
max_edges: 7000
complete_order: 4
max_phrases: 7000000
signal_dropout: 0.2
edge_weight_decay: 1.0
quantize: true
count_sketch_bytes: 1600000
data_name: Chinese Wikipedia articles, written by its contributors and converted to Simplified script
data_license: CC BY-SA 4.0
model_license: cc-by-sa-4.0
language: zh
example_prompt: 北京大学位于
