# @package _global_
# BANKING77 (Casanueva et al., 2020; CC BY 4.0): a bank customer's message in, one of 77 intents out.
# Name its training file with dataset.path. docs/tutorial.md walks through it.
dataset:
  path: banking77_train.csv
  columns:
    prompt: text
    completion: category
  system_prompt: Name the intent.
  chat_template: builtin:bare  # a chat's headings would be a quarter of the work
  val_fraction: 0.03
optimizer:
  lr: 1.5e-3
lr_scheduler:
  name: linear
