# The default checkpoint, fourth stage: an answer adapter, on text alone. It takes the next stage's local data.
# The shipped weights had this stage from a prototype of this trainer, whose rule-made questions were worded otherwise.
init_from: runs/pic-smollm2-135m-kv-long
objective: answers
frozen_compressor: true
data: rajpurkar/squad
data_name: the SQuAD v1.1 training set (Rajpurkar et al. 2016), FairytaleQA (Xu et al. 2022), BoolQ's passages and questions (Clark et al. 2019), and questions made by rule on tables and texts
data_license: CC BY-SA 3.0 and 4.0, Apache-2.0 and PSF-2.0
shares: [74, 0, 4, 4, 6, 12]
planted: 0.1
ratios: [4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]  # the first is the checkpoint's default; the prototype read only text
group_sizes: [1, 1, 1, 1, 2, 3]
max_steps: 553
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
warmup_steps: 40
learning_rate: 3.3e-4
eval_size: 0
half_weights: true
output_dir: runs/pic-smollm2-135m-answers-text
