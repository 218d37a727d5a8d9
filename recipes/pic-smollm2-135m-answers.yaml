# The default checkpoint, last stage: the answer adapter and the compressor learn together, on lone segments.
# It also takes local data, as --question_data, --text_data and --table_data: docs/pic-training.md lists it.
init_from: runs/pic-smollm2-135m-answers-text
context_slots: 0
objective: answers
data: rajpurkar/squad
data_name: the SQuAD v1.1 training set (Rajpurkar et al. 2016; written by crowdworkers on Wikipedia text); model-labelled questions on English Wikipedia, Python's manual and Schema-Guided Dialogue (Rastogi et al. 2020); FairytaleQA (Xu et al. 2022; written by education experts); BoolQ's development passages and questions, without their labels (Clark et al. 2019); and questions made by rule on English Wikipedia, Python's manual and the tables of WikiTableQuestions (Pasupat and Liang 2015)
data_license: CC BY-SA 3.0 and 4.0; FairytaleQA is under Apache-2.0, and Python's manual under PSF-2.0
shares: [47, 4, 2, 10, 19, 18]
planted: 0.14
ratios: [4, 4, 4, 4, 4, 8, 16, 16, 16, 16, 32, 0, 0]
group_sizes: [1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 3, 5]
max_steps: 230
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
warmup_steps: 12
learning_rate: 2.5e-4
seed: 3
eval_size: 0
half_weights: true
output_dir: runs/pic-smollm2-135m-answers
