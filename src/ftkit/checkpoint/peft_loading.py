"""The one loader of adapters: PEFT itself attaches an adapter to a model that has no weights.

So PEFT's own rules decide which layer a key means, what its scale is and what stays tied, also for adapters that an
older transformers named differently. Training, evaluating and merging all start from the result.
"""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from peft.utils.other import AuxiliaryTrainingWrapper
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ftkit.config.adapter_defaults import WEIGHTS_FILE, read_peft_config, trained_tokens
from ftkit.config.head import Head, read_head
from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError
from ftkit.models import anatomy
from ftkit.models.description import ModelDescription, describe_model, text_model_class, with_vocabulary
from ftkit.models.skeleton import build_skeleton

ADAPTER_NAME = "default"
# With these, the adapted model is no sum of the base model's weights and the stored tensors.
_OTHER_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "megatron_config",
    "monteclora_config",
    "use_bdlora",
    "use_qalora",
    "velora_config",
)
# Any other initialisation, such as PiSSA, also rewrites the base weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


class _Misfit(Exception):
    """The adapter is not one of this model."""


@dataclass(frozen=True)
class AttachedAdapter:
    """A model on the meta device to which PEFT has attached an adapter, with the adapter's values."""

    base: ModelDescription  # as its files hold it, or its language model alone
    adapted: ModelDescription  # the same, with the adapter's vocabulary
    text_only: bool  # whether the adapter is one of a multimodal model's language model alone
    has_tables: bool  # whether its tensors give the size of the vocabulary, and not only its token ids
    wrapped: Any  # the PeftModel, on the meta device
    paths: Mapping[nn.Module, str]  # of the base model's modules, before PEFT wrapped them
    originals: Mapping[str, Tensor]  # the base model's parameters, by all their names
    values: Mapping[int, Tensor]  # the stored value of each of `wrapped`'s tensors that has one, by `id`


def attach_adapter(folder: Path, model: ModelConfig, base: ModelDescription | None = None) -> AttachedAdapter:
    """Load the adapter in `folder` onto the model, or refuse it. No base weight is fetched.

    `base` replaces the description that `model`'s `config.json` gives.
    """
    options = read_peft_config(folder)
    _refuse_other_variants(options, folder)
    tensors = read_tensors(folder)
    base = base or describe_either(dataclasses.replace(model, vocab_size=None, text_only=False), read_head(folder))
    try:
        return _attach(base, options, tensors, text_only=False)
    except _Misfit as misfit:
        if text_model_class(base.config) is not None and not base.classifies:
            with contextlib.suppress(_Misfit):
                text_model = describe_either(dataclasses.replace(model, vocab_size=None, text_only=True))
                return _attach(text_model, options, tensors, text_only=True)
        raise UserError(f"The adapter in {folder} does not fit model.path={model.path}: {misfit}.") from misfit


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Read an adapter's safetensors file, and refuse one that is missing, damaged or not finite."""
    if not (folder / WEIGHTS_FILE).is_file():
        raise UserError(f"{folder} has no {WEIGHTS_FILE}. ftkit reads no pickled adapters: save it with safetensors.")
    try:
        tensors = load_file(folder / WEIGHTS_FILE)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {folder / WEIGHTS_FILE}: {error}") from error
    refuse_non_finite(tensors, f"The adapter in {folder} is damaged")
    return tensors


def refuse_non_finite(tensors: Mapping[str, Tensor], consequence: str) -> None:
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise UserError(f"{key} is not finite. {consequence}.")


def _refuse_other_variants(options: Mapping[str, Any], folder: Path) -> None:
    """Raise `UserError` for PEFT options that are not plain LoRA, rsLoRA or DoRA on the unaltered base."""
    if used := [name for name in _OTHER_VARIANTS if options.get(name)]:
        raise UserError(f"The adapter in {folder} uses {used[0]}, which ftkit can neither train, merge nor run.")
    if (start := options.get("init_lora_weights", True)) not in _PLAIN_INITIALISATIONS:
        raise UserError(
            f"The adapter in {folder} uses init_lora_weights={start}, so it belongs to altered base weights. Save it "
            "as a plain LoRA, with path_initial_model_for_weight_conversion in PEFT's save_pretrained."
        )


def describe_either(model: ModelConfig, head: Head | None = None) -> ModelDescription:
    """Describe a causal or a masked language model, or with a `head` a classifier. No model is both of the first."""
    try:
        return describe_model(model, head=head)
    except UserError as error:
        if head is not None:
            raise
        try:
            return describe_model(model, masked=True)
        except UserError:
            raise error from None


def _attach(
    base: ModelDescription, options: Mapping[str, Any], tensors: Mapping[str, Tensor], text_only: bool
) -> AttachedAdapter:
    """Have PEFT attach the adapter to the base model's skeleton, resized to the adapter's vocabulary."""
    model, adapted = build_skeleton(base.model_class, base.config, torch.float32), base
    rows = _table_rows(model, tensors)
    if (
        vocabulary := rows or max(base.sizes.vocabulary, 1 + max(trained_tokens(options), default=0))
    ) != base.sizes.vocabulary:
        adapted = with_vocabulary(base, vocabulary)
        model = build_skeleton(adapted.model_class, adapted.config, torch.float32)
    paths = {module: path for path, module in model.named_modules()}
    originals = dict(model.named_parameters(remove_duplicate=False))
    wrapped, values = _load_into(model, options, tensors)
    return AttachedAdapter(base, adapted, text_only, rows is not None, wrapped, paths, originals, values)


def _table_rows(model: Any, tensors: Mapping[str, Tensor]) -> int | None:
    """Return the size of the vocabulary in an adapter's own tables, if it has any.

    PEFT does not record that the embeddings were resized. The shapes of the adapter's tensors show it.
    """
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    paths = "|".join(re.escape(anatomy.path_of(model, table)) for table in tables if table is not None)
    sized = re.compile(rf"base_model\.model\.(?:{paths})\.(?:\w+\.)*?(weight|lora_embedding_A)")
    for key, tensor in tensors.items():
        if (found := sized.fullmatch(key)) and ".lora_A." not in key and tensor.ndim == 2:
            return tensor.shape[0 if found[1] == "weight" else 1]
    return None


def _load_into(
    model: nn.Module, options: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[nn.Module, dict[int, Tensor]]:
    """Return the wrapped model, and the stored value of each of its tensors that has one."""
    offered: dict[str, Tensor] = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # they are about training, and about the meta device
            config = peft.PeftConfig.from_peft_type(**{**options, "init_lora_weights": False, "runtime_config": None})
            config.runtime_config = peft.LoraRuntimeConfig()
            wrapped = peft.PeftModel(model, config, ADAPTER_NAME, low_cpu_mem_usage=True)
            wrapped.register_load_state_dict_pre_hook(lambda _, state, *__: offered.update(state))
            outcome = peft.set_peft_model_state_dict(wrapped, dict(tensors), ADAPTER_NAME)
    except KeyError as error:
        raise _Misfit(f"it lacks {_shown(str(error.args[0]))}") from error
    except (ValueError, TypeError, RuntimeError, IndexError) as error:
        lines = [line.strip() for line in str(error).splitlines() if not line.startswith("Error(s) in loading")]
        raise _Misfit(_shown(next(iter(lines), type(error).__name__)).rstrip(".")) from error
    # With resized embeddings, PEFT saves a wrapper's insides a second time, and never reads them.
    wrappers = tuple(f"{path}." for path, each in wrapped.named_modules() if isinstance(each, AuxiliaryTrainingWrapper))
    if unexpected := [key for key in outcome.unexpected_keys if not key.startswith(wrappers)]:
        raise _Misfit(f"the model has no place for {_shown(unexpected[0])}")
    held = wrapped.state_dict(keep_vars=True)
    values = {id(tensor): offered[name] for name, tensor in held.items() if name in offered}
    for name, tensor in held.items():
        if ADAPTER_NAME in name.split(".") and id(tensor) not in values and "trainable_tokens_original" not in name:
            raise _Misfit(f"it lacks {_shown(name)}")
    return wrapped, values


def _shown(text: str) -> str:
    return text.replace("base_model.model.", "").replace(f".{ADAPTER_NAME}", "")
