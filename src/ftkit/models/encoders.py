"""Masked language models, in which each token sees those after it too."""

from typing import Any

import torch
import transformers
from torch import Tensor

from ftkit.adapters.peft_format import is_classifier
from ftkit.batch import Batch

# Others are tried, and trusted if their twin agrees.
LISTED_ENCODERS = ("modernbert", "bert", "roberta", "xlm-roberta")


def masked_class(config: Any) -> Any:
    """Return the class that predicts masked tokens for this config, or None."""
    mapping = transformers.MODEL_FOR_MASKED_LM_MAPPING
    encodes = type(config) in mapping and not getattr(config, "is_decoder", False)
    return mapping[type(config)] if encodes and not config.is_encoder_decoder else None


def is_encoder(model_class: Any, config: Any) -> bool:
    """Return whether a model attends in both directions: a masked language model, or a classifier on one."""
    masked = masked_class(config)
    return masked is not None and (model_class is masked or is_classifier(model_class))


def encoder_positions(model: Any, batch: Batch) -> Tensor:
    """Return an encoder's `position_ids`.

    RoBERTa and its kin count from their padding id on, and leave padding tokens out of the count.
    """
    embeddings = getattr(model.base_model, "embeddings", None)
    if not hasattr(embeddings, "create_position_ids_from_input_ids"):
        return batch.position_ids
    assert embeddings is not None
    counted = (batch.input_ids != embeddings.padding_idx).long()
    total, first = counted.cumsum(0), torch.arange(len(counted)) - batch.position_ids
    return (total - (total - counted)[first]) * counted + embeddings.padding_idx
