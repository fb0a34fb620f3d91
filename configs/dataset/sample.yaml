# @package _global_
# A few model-written chats that ship with ftkit.
dataset:
  path: builtin:sample
