"""Reading a model's `config.json`, and choosing its class in transformers."""

import json
from pathlib import Path
from typing import Any

import transformers

from ftkit.adapters.quantisation.config import Quantisation, read_quantisation, unsupported
from ftkit.errors import UserError
from ftkit.models.encoders import masked_class


def read_config(folder: Path, shown: str) -> tuple[Any, Quantisation | None]:
    """Return the transformers config of the unquantised model, and how the checkpoint is quantised."""
    file = folder / "config.json"
    if not file.is_file():
        if any(folder.glob("*.gguf")):
            raise unsupported(f"model.path={shown} holds a model in llama.cpp's GGUF format")
        adapter = " It holds an adapter: use lora.init_from." if (folder / "adapter_config.json").exists() else ""
        raise UserError(f"model.path={shown} has no config.json, so it is not a transformers model.{adapter}")
    try:
        content = json.loads(file.read_bytes())
        kind, quantisation = content.get("model_type"), read_quantisation(content, shown)
        if kind not in transformers.CONFIG_MAPPING:
            raise UserError(
                f"model.path={shown} is of type {kind}, which transformers {transformers.__version__} does not "
                "contain. ftkit runs no code from a model's repository; a newer transformers may have it."
            )
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except UserError:
        raise
    except Exception as error:  # transformers validates configs with error classes of several libraries
        raise UserError(f"Cannot read {file}: {error}") from error
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config, quantisation


def causal_class(config: Any, shown: str) -> Any:
    """Return the causal language model's class for this config, or raise `UserError`."""
    mappings = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    if config.get_text_config() is not config:
        classes.reverse()  # the causal class may expect the text config alone
    saved_as = config.architectures or ()
    # An encoder such as BERT has a causal class too, in which each token would see its own label.
    if not classes or config.is_encoder_decoder or masked_class(config):
        advice = " Use recipe=lora_mlm_distributed, or lora_classifier_distributed." if masked_class(config) else ""
        raise UserError(
            f"model.path={shown} is a {config.model_type} model, which is not a causal language model.{advice}"
        )
    # The class that wrote the files decides the names in the adapter.
    return next((candidate for candidate in classes if candidate.__name__ in saved_as), classes[0])


def encoder_class(config: Any, shown: str) -> Any:
    """Return the masked language model's class for this config, or raise `UserError`."""
    if (found := masked_class(config)) is None:
        raise UserError(
            f"model.path={shown} is a {config.model_type} model, which is not a masked language model. "
            "Choose one, such as model=modernbert_base."
        )
    return found
