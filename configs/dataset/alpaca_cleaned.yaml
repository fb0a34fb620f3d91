# @package _global_
dataset:
  path: yahma/alpaca-cleaned
  split: train[:95%]
  val_split: train[95%:]
