# @package _global_
# A reward model with LoRA, from preference pairs.
defaults:
  - /dataset: sample_pairs
  - _self_

recipe: lora_reward_distributed
