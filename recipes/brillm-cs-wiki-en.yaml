# English, with a tokenizer of subwords. docs/brillm-cs-results.md describes the data.
#   brillm-cs train --recipe recipes/brillm-cs-wiki-en.yaml --data TRAIN --eval_data VALIDATION --output_dir brillm-cs-wiki-en
max_edges: 22000
num_train_epochs: 1
signal_dropout: 0.05
quantize: true
data_name: English Wikipedia articles, written by its contributors
data_license: CC BY-SA 3.0
model_license: cc-by-sa-3.0
language: en
example_prompt: The city is
