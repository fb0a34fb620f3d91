"""One parallelism layer for base weights and adapters."""
