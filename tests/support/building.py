"""A model built as a run builds it, for tests that look inside a step. Call it on the ranks."""

import contextlib

from ftkit.config.compose import compose
from ftkit.config.recipes import recipe_named
from ftkit.train.assembly import build_trainer, read_inputs
from ftkit.train.run import start_run


@contextlib.contextmanager
def trainer_for(overrides):
    """Yields the trainer, and all the examples as one step."""
    with start_run(compose(overrides)) as run:
        inputs = read_inputs(recipe_named(run.config.recipe), run.config)
        examples = inputs.data.train
        yield build_trainer(run, inputs), {index: examples[index] for index in range(len(examples))}
