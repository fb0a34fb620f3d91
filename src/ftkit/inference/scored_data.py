"""The data that an adapter is scored on, read as its training data was."""

import dataclasses
from typing import Any

from ftkit.config.schema import Config
from ftkit.data.prepare import Data, prepare_data
from ftkit.data.summary import report
from ftkit.errors import UserError
from ftkit.inference.adaptation import Adaptation
from ftkit.inference.settings import Settings
from ftkit.runtime import log


def prepare_scored_data(settings: Settings, adaptation: Adaptation, tokenizer: Any) -> tuple[Config, Data]:
    """The examples are in `Data.train`."""
    config, masked = dataclasses.replace(settings.config, dataset=settings.dataset()), adaptation.base.bidirectional
    try:
        data = prepare_data(config, tokenizer, masked=masked)
    except UserError as error:
        # A test set need not have the shape of the training set.
        config = dataclasses.replace(settings.config, dataset=settings.dataset(same_rows=False))
        if config.dataset == settings.dataset() or not any(word in str(error) for word in ("column", "input_ids")):
            raise
        try:
            data = prepare_data(config, tokenizer, masked=masked)
        except UserError:
            raise UserError(f"{error} The format and columns come from the adapter, unless you set them.") from error
        log.info("These rows lack the columns that the adapter was trained on, so their own are read.")
    if not masked and all(store.manifest.has_pairs and not source.split_turns for source, store in data.summary.sets):
        data = prepare_data(config, tokenizer, pairs=True)
    report(data, "Scored")
    return config, data
