# The first of the default checkpoint's two runs: mostly joined passages, through a prompt without a lead.
# Token rarity was also counted on 2,128 English Wikipedia articles: give such text as --rarity_data.
base: HuggingFaceTB/SmolLM2-135M-Instruct
base_revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
carrier: kv
objective: qa
data: rajpurkar/squad
data_name: the SQuAD v1.1 training set (Rajpurkar et al. 2016; written by crowdworkers on Wikipedia text), with English Wikipedia articles for the token counts
data_license: CC BY-SA 4.0
prompt_steps: 150
answer_lead: ""
ratios: [4]
group_sizes: [1, 1, 1, 1, 1, 1, 3, 5, 6]
max_steps: 220
warmup_steps: 15
lr_scheduler_type: polynomial
lr_scheduler_kwargs: {lr_end: 6.71e-4}
learning_rate: 1.2e-3
dtype: bfloat16
bf16: true
eval_size: 0
output_dir: runs/pic-smollm2-135m-kv-warmup
