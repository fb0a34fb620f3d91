"""`ftkit run --multirun`: training the runs of a sweep, here or through Hydra's plugins, and comparing them."""
