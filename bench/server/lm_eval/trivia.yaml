# Model-written questions, only for checking that two backends score alike.
task: trivia
dataset_path: json
dataset_kwargs:
  data_files:
    test: bench/server/lm_eval/trivia.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
  - metric: acc_norm
  - metric: brier_score
