"""Sequence classifiers: transformers' `...ForSequenceClassification` models, with their heads run on packed examples.

Those models pool a padded batch, one example to a row. Here the same pooling picks each example's tokens out of one
packed sequence, and the model's own layers do the rest.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from ftkit.adapters.peft_format import is_classifier
from ftkit.batch import Batch, TokenShare
from ftkit.config.head import Head
from ftkit.errors import UserError
from ftkit.runtime.collectives import Group
from ftkit.runtime.device import to_device

# The modules that PEFT trains whole in a classifier.
HEAD_MODULES = ("pre_classifier", "classifier", "score")


def _roberta(model: Any, first: Tensor) -> Any:
    head = model.classifier
    return head.dropout(torch.tanh(head.dense(head.dropout(first))))


# By `model_type`: from an encoder's pooled states [examples, hidden] to the input of its head's last layer.
ENCODER_HEADS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "modernbert": lambda model, pooled: model.drop(model.head(pooled)),
    "bert": lambda model, first: model.dropout(model.bert.pooler(first[:, None])),
    "distilbert": lambda model, first: model.dropout(torch.relu(model.pre_classifier(first))),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), _roberta),
}


def classifier_class(config: Any, shown: str) -> Any:
    """Return transformers' classifier for a config, or refuse a model that has none."""
    mapping = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if config.is_encoder_decoder:
        raise UserError(f"model.path={shown} is an encoder-decoder. Choose an encoder or a decoder.")
    if type(config) not in mapping:
        raise UserError(
            f"model.path={shown} is a {config.model_type} model, for which transformers {transformers.__version__} has "
            "no sequence classifier, so nothing could load the result. Choose another, such as model=modernbert_base "
            "or model=qwen3_8b."
        )
    return mapping[type(config)]


def config_with_head(config: Any, head: Head) -> Any:
    """Return a copy of a config with the head's labels.

    `architectures` names a classifier afterwards only if the last layer in the model's files has these outputs.
    """
    stored, config = Head.of_config(config.to_dict()), copy.deepcopy(config)
    same_size = stored is not None and len(stored.labels) == len(head.labels)
    if same_size and head.problem_type is None:
        return config
    for name, value in head.config_values().items():
        setattr(config, name, value)
    if (
        stored is None
        or not same_size
        or (stored.problem_type and len(head.labels) > 1 and stored.labels != head.labels)
    ):
        config.architectures = None
    return config


def head_paths(model: Any) -> tuple[str, ...]:
    """Return the modules that a classifier trains whole, with that of the last layer last. Other models have none.

    A pooler is among them, since a masked language model's files have none, or one that another task has trained.
    """
    if not is_classifier(type(model)):
        return ()
    poolers = (path for path in ("pooler", f"{model.base_model_prefix}.pooler") if _has_weights(model, path))
    return (*poolers, *(path for path in HEAD_MODULES if _has_weights(model, path)))


def _has_weights(model: nn.Module, path: str) -> bool:
    return any(name.startswith(f"{path}.") for name, _ in model.named_parameters())


def last_layer_path(model: Any) -> str:
    """Return the path of the layer that gives a classifier's logits."""
    if not (paths := [path for path in head_paths(model) if path in HEAD_MODULES]):
        raise UserError(f"{type(model).__name__} has no head that PEFT saves. Choose another model.")
    weights = [name for name, _ in model.get_submodule(paths[-1]).named_parameters(paths[-1]) if "weight" in name]
    return weights[-1].removesuffix(".weight")


def packed_logits(model: Any, last_layer: Any, hidden: Tensor, batch: Batch, own: TokenShare, cp: Group) -> Tensor:
    """Pool this CP rank's `hidden` [tokens, hidden] over each sequence, and return [sequences, outputs] in float32."""
    config = model.config
    if config.model_type not in ENCODER_HEADS:
        features = _states_at(_last_tokens(batch, config.get_text_config().pad_token_id), hidden, own, cp)
    elif getattr(config, "classifier_pooling", None) == "mean":
        features = ENCODER_HEADS[config.model_type](model, _mean_states(hidden, batch))
    else:
        first = _states_at([places[0] for places in batch.sequences], hidden, own, cp)
        features = ENCODER_HEADS[config.model_type](model, first)
    # In bfloat16, a logit or a reward would keep under three digits.
    bias = None if last_layer.bias is None else last_layer.bias.float()
    return nn.functional.linear(features.float(), last_layer.weight.float(), bias)


def _last_tokens(batch: Batch, pad_token: int | None) -> list[int]:
    """Return where transformers reads each sequence of a decoder: at its last token that is not the padding token."""
    is_real = batch.input_ids.numpy() != pad_token
    return [places[np.flatnonzero(is_real[places]).max(initial=0)] for places in batch.sequences]


def _states_at(tokens: Sequence[int], hidden: Tensor, own: TokenShare, cp: Group) -> Tensor:
    """Return the states [len(tokens), hidden] of some of the micro-batch's tokens, on every CP rank."""
    places = to_device(own.places(torch.tensor(tokens, dtype=torch.long)), hidden.device)
    if cp.size == 1:
        return hidden.index_select(0, places)
    return cp.all_reduce(hidden.index_select(0, places.clamp(min=0)).masked_fill((places < 0)[:, None], 0))


def _mean_states(hidden: Tensor, batch: Batch) -> Tensor:
    """Return each sequence's mean state [sequences, hidden]. A matmul adds in a fixed order, as a scatter does not."""
    owners = np.full(len(hidden), -1)
    for number, places in enumerate(batch.sequences):
        owners[places] = number
    numbers = torch.arange(len(batch.sequences), device=hidden.device)
    members = (to_device(torch.from_numpy(owners), hidden.device) == numbers[:, None]).float()
    return (members @ hidden.float() / members.sum(1, keepdim=True)).to(hidden.dtype)
