"""The data pipeline. `prepare.py` runs its stages, which are the sub-packages, in this order:

`sources` finds the files, `readers` yields their rows, `formats` and `chat` normalise a row, and `encoding` tokenises
it into a `store` in the `cache`. During training, `batching` turns each step's examples into packed micro-batches.
"""
