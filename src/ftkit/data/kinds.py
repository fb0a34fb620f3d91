"""The kinds of data that a recipe can name, and how each one is read."""

from dataclasses import dataclass
from typing import Any

from ftkit.config.schema import Config
from ftkit.data.labelled import read_labelled
from ftkit.data.prepare import Data, prepare_data
from ftkit.recipe import DataKind, Recipe


@dataclass(frozen=True)
class Reading:
    """How rows become the examples of one kind of data."""

    pairs: bool = False  # an example has a chosen and a rejected side
    masked: bool = False  # the model is a masked language model, and labels are drawn during training
    prompts: bool = False  # an example is a prompt, whose answers the objective generates
    labelled: bool = False  # an example is a text with a classifier's targets


READINGS: dict[DataKind, Reading] = {
    "supervised": Reading(),
    "preference": Reading(pairs=True),
    "masked": Reading(masked=True),
    "prompts": Reading(prompts=True),
    "labelled": Reading(labelled=True),
}


def read_data(recipe: Recipe, config: Config, tokenizer: Any) -> Data:
    """Tokenise the data as a recipe takes it. A pair's sides are still apart: `pairs.paired` joins them."""
    reading = READINGS[recipe.data]
    keeps_rows = recipe.keeps_rows or any(":" in name for name in config.eval.metrics)  # a user's scorer reads them
    if reading.labelled:
        return read_labelled(config, tokenizer, keeps_rows)
    return prepare_data(config, tokenizer, **vars(reading), keeps_rows=keeps_rows)
