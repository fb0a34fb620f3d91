"""Resuming a run: choosing its checkpoint, comparing the run with it, and restoring the state.

The keys that a checkpoint supplies are needed before torch is imported, and are in `config/resume_defaults.py`.
"""
