# The shipped checkpoint. docs/brillm-cs-results.md describes the data.
#   brillm-cs train --recipe recipes/brillm-cs-wiki-zh.yaml --data TRAIN --eval_data VALIDATION --output_dir brillm-cs-wiki-zh
max_edges: 22000
num_train_epochs: 3
signal_dropout: 0.15
edge_weight_decay: 1.0
quantize: true
data_name: Chinese Wikipedia articles, written by its contributors and converted to Simplified script
data_license: CC BY-SA 4.0
model_license: cc-by-sa-4.0
language: zh
example_prompt: 北京大学位于
