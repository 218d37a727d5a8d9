# The task prompt of both shipped checkpoints, first the part between the context and the question.
base: HuggingFaceTB/SmolLM2-135M-Instruct
base_revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
objective: prompt
data: rajpurkar/squad
data_name: the SQuAD v1.1 training set (Rajpurkar et al. 2016; written by crowdworkers on Wikipedia text)
data_license: CC BY-SA 4.0
prompt_steps: 150
answer_lead: ""
dtype: bfloat16
bf16: true
output_dir: runs/pic-smollm2-135m-prompt-1
