"""Placing a model on the ranks: FSDP, tensor, context and expert parallelism, the trainable state, and compile."""
