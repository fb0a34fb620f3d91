# @package _global_
# The hyperparameters of torchtune's Scout LoRA config, whose 2 examples on each of 8 devices make a step of 16.
defaults:
  - /dataset: alpaca_cleaned
  - _self_

model:
  path: meta-llama/Llama-4-Scout-17B-16E-Instruct
  vision_encoder: frozen
  projector: lora
lora:
  rank: 16
  alpha: 32
  dropout: 0.0
  target_modules: [q_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
  experts: true
train:
  epochs: 1
  global_batch_size: 16
  activation_checkpointing: true
optimizer:
  name: adamw
  lr: 2.0e-5
  weight_decay: 0.01
  max_grad_norm: null
lr_scheduler:
  name: cosine
  warmup_steps: 100
