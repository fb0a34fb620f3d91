"""Checks of the fast path against plain transformers + PEFT, at the start of a run and in `ftkit doctor`."""
