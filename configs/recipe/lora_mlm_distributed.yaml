# @package _global_
# Masked language modelling with LoRA. It needs an encoder, such as model=modernbert_base.
defaults:
  - /dataset: sample_text
  - _self_

recipe: lora_mlm_distributed
