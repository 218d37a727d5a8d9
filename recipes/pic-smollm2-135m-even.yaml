# The default checkpoint, last stage: mostly reading without the answer adapter, of even memories and of exact strings.
# It also takes local data, as --question_data, --text_data and --table_data: docs/pic-training.md lists it.
init_from: runs/pic-smollm2-135m-answers
objective: answers
data: rajpurkar/squad
data_name: the SQuAD v1.1 training set (Rajpurkar et al. 2016; written by crowdworkers on Wikipedia text); model-labelled questions on English Wikipedia, Python's manual and Schema-Guided Dialogue (Rastogi et al. 2020); FairytaleQA (Xu et al. 2022; written by education experts); BoolQ's development passages and questions, without their labels (Clark et al. 2019); and questions made by rule on English Wikipedia, Python's manual and the tables of WikiTableQuestions (Pasupat and Liang 2015)
data_license: CC BY-SA 3.0 and 4.0; FairytaleQA is under Apache-2.0, and Python's manual under PSF-2.0
shares: [58, 3, 2, 3, 10, 24]
planted: 0.3
even_share: 0.55
plain_share: 0.9
ratios: [4, 4, 4, 4, 4, 4, 4, 8, 16, 16, 16, 0]
group_sizes: [1, 1, 1, 1, 1, 1, 2, 3]
max_steps: 84
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
warmup_steps: 6
learning_rate: 2.0e-4
seed: 4
eval_size: 0
half_weights: true
output_dir: runs/pic-smollm2-135m-even
