"""`ftkit plan`: predicting a run's memory and traffic, from a step traced on fake tensors and a fake process group."""
