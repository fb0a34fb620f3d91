"""LoRA on linear layers, fused experts and added tokens, and its PEFT format."""
