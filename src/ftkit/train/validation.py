"""The validation losses of a run: one for all its validation data, or one for each set of a mix and their total."""

from ftkit.data.prepare import Data
from ftkit.train.trainer import Trainer


def validation_means(trainer: Trainer, data: Data, batch_size: int) -> dict[str, float]:
    """Return the objective's means on the validation data, such as `eval_loss`. Every rank must call it.

    Each set of a mix gets its own, as `eval_loss/LABEL`, and the total weighs those as the training does. A mean over
    the pooled examples would let the set with the longest answers hide what happens to the others.
    """
    assert data.validation is not None
    if not data.validation_sets:
        return trainer.evaluate(data.validation, batch_size)
    totals: dict[str, float] = {}
    by_set: dict[str, float] = {}
    for own in data.validation_sets:
        for name, mean in trainer.evaluate(data.validation, batch_size, own.indices).items():
            totals[name] = totals.get(name, 0.0) + own.weight * mean
            by_set[f"{name}/{own.label}"] = mean
    return totals | by_set
