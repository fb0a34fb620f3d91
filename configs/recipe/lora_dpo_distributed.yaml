# @package _global_
# Direct preference optimisation with LoRA.
defaults:
  - /dataset: sample_pairs
  - _self_

recipe: lora_dpo_distributed
optimizer:
  lr: 5.0e-6
