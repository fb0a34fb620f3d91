"""What a run would need, from a step traced on fake tensors and a fake process group."""
