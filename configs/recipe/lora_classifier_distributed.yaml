# @package _global_
# A classifier with LoRA, on an encoder such as model=modernbert_base or on a decoder.
defaults:
  - /dataset: sample_labels
  - _self_

recipe: lora_classifier_distributed
train:
  epochs: 3
optimizer:
  lr: 6.0e-4
lr_scheduler:
  name: linear
