"""torchtune's saved adapters, converted to PEFT's format without torchtune."""
