# A short run on a second model, from unlabelled text. Give it --data.
base: HuggingFaceTB/SmolLM2-360M-Instruct
objective: distill
group_sizes: [1]
max_steps: 16
eval_size: 96
output_dir: runs/pic-smollm2-360m-distill
