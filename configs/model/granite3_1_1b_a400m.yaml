# @package _global_
model:
  path: ibm-granite/granite-3.1-1b-a400m-instruct
