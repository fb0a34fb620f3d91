# @package _global_
# GRPO with LoRA: learning from the rewards of the model's own answers.
recipe: lora_grpo_distributed
train:
  global_batch_size: 8
optimizer:
  lr: 1.0e-5
