"""Experiment tracking: sample generations, TensorBoard and W&B. Trackers tail a run's files, and never hold it up."""
