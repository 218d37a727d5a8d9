# The embeddings checkpoint, last stage: the compressor and the default checkpoint's answer adapter learn together.
# It also took FairytaleQA and BoolQ as --question_data, English Wikipedia as --text_data, and --table_data.
init_from: runs/pic-smollm2-135m-embeddings-2-short
prompt_from: runs/pic-smollm2-135m-answers
segment_size: 256
objective: answers
data: rajpurkar/squad
data_name: the SQuAD v1.1 training set (Rajpurkar et al. 2016; written by crowdworkers on Wikipedia text); FairytaleQA (Xu et al. 2022; written by education experts); BoolQ's development passages and questions, without their labels (Clark et al. 2019); and questions made by rule on English Wikipedia and the tables of WikiTableQuestions (Pasupat and Liang 2015)
data_license: CC BY-SA 3.0 and 4.0; FairytaleQA is under Apache-2.0
shares: [90, 2, 2, 4, 2]
ratios: [4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 8, 0]
group_sizes: [1]
decline_threshold: 0.5  # the fitted one declines too many questions that a slot answers
max_steps: 120
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
warmup_steps: 8
learning_rate: 4.0e-4
seed: 5
eval_size: 0
half_weights: true
output_dir: runs/pic-smollm2-135m-embeddings-3-answers
