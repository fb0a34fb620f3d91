"""An adapter's tensors as changes to its base model's.

PEFT itself attaches the adapter, to a model without weights. So its own rules decide which layer a key means, what
its scale is and what stays tied, also for adapters that an older transformers named differently.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import peft
import torch
from peft.tuners import lora
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from ftkit.errors import UserError
from ftkit.inference.change import Change

_NAME = "default"
# With these, the adapted model is no sum of the base model's weights and the stored tensors.
_UNMERGEABLE = (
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
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class Misfit(Exception):
    """The adapter is not one of this model."""


def refuse_unmergeable(options: Mapping[str, Any], where: str) -> None:
    if used := [name for name in _UNMERGEABLE if options.get(name)]:
        raise UserError(f"The adapter in {where} uses {used[0]}, which ftkit can neither merge nor run.")
    if (start := options.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise UserError(
            f"The adapter in {where} has init_lora_weights={start}, so it belongs to altered base weights. Save it as "
            "a plain LoRA, with path_initial_model_for_weight_conversion in PEFT's save_pretrained."
        )


def changes_to(model: nn.Module, options: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Change]:
    """By the names of the model's tensors. The model, which is on the meta device, is used up."""
    paths = {module: path for path, module in model.named_modules()}
    originals = dict(model.named_parameters(remove_duplicate=False))
    wrapped, values = _attach(model, options, tensors)
    names = {id(tensor): name for name, tensor in wrapped.state_dict(keep_vars=True).items()}

    def value(parameter: Tensor) -> Tensor:
        if id(parameter) not in values:
            raise Misfit(f"it lacks {_shown(names[id(parameter)])}")
        return values[id(parameter)]

    changes: dict[str, Change] = defaultdict(Change)
    for name, parameter in originals.items():
        if id(parameter) in values:  # a resized embedding, or a trained bias
            changes[name].whole = value(parameter)
    for module in wrapped.modules():
        if isinstance(module, ModulesToSaveWrapper):
            for name, tensor in module.modules_to_save[_NAME].state_dict(keep_vars=True).items():
                changes[f"{paths[module.original_module]}.{name}"].whole = value(tensor)
        elif isinstance(module, TrainableTokensWrapper):
            tokens = module.token_adapter
            change = changes[f"{paths[tokens.get_base_layer()]}.weight"]
            change.token_ids = torch.tensor(tokens.token_indices[_NAME])
            change.token_rows = value(tokens.trainable_tokens_delta[_NAME])
        elif isinstance(module, lora.LoraLayer):
            path = paths[module.get_base_layer()]
            _add_low_rank(changes[f"{path}.{getattr(module, 'parameter_name', 'weight')}"], module, path, value)
            if module.lora_bias[_NAME]:
                if f"{path}.bias" not in originals:
                    raise UserError(f"The adapter's lora_bias cannot be merged: {path} has no bias to add it to.")
                changes[f"{path}.bias"].shift = module.scaling[_NAME] * value(module.lora_B[_NAME].bias).float()
    return dict(changes)


def _attach(
    model: nn.Module, options: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[nn.Module, dict[int, Tensor]]:
    """The wrapped model, and the stored value for each of its tensors that has one, by identity."""
    offered: dict[str, Tensor] = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # they are about training, and about the meta device
            config = peft.PeftConfig.from_peft_type(**{**options, "init_lora_weights": False, "runtime_config": None})
            config.runtime_config = peft.LoraRuntimeConfig()
            wrapped = peft.PeftModel(model, config, _NAME, low_cpu_mem_usage=True)
            wrapped.register_load_state_dict_pre_hook(lambda _, state, *__: offered.update(state))
            outcome = peft.set_peft_model_state_dict(wrapped, dict(tensors), _NAME)
    except KeyError as error:
        raise Misfit(f"it lacks {_shown(str(error.args[0]))}") from error
    except (ValueError, TypeError, RuntimeError, IndexError) as error:
        lines = [line.strip() for line in str(error).splitlines() if not line.startswith("Error(s) in loading")]
        raise Misfit(_shown(next(iter(lines), type(error).__name__)).rstrip(".")) from error
    # With resized embeddings, PEFT saves a wrapper's insides a second time, and never reads them.
    wrappers = tuple(f"{path}." for path, each in wrapped.named_modules() if isinstance(each, AuxiliaryTrainingWrapper))
    if unexpected := [key for key in outcome.unexpected_keys if not key.startswith(wrappers)]:
        raise Misfit(f"the model has no place for {_shown(unexpected[0])}")
    held = wrapped.state_dict(keep_vars=True)
    return wrapped, {id(tensor): offered[name] for name, tensor in held.items() if name in offered}


def _add_low_rank(change: Change, layer: Any, path: str, value: Callable[[Tensor], Tensor]) -> None:
    base = layer.get_base_layer()
    if change.left is not None or getattr(base, "groups", 1) > 1 or isinstance(layer, lora.layer.MultiheadAttention):
        raise UserError(f"ftkit cannot merge the kind of adapter that is on {path}.")
    if isinstance(layer, lora.Embedding):
        a, b, transposed = value(layer.lora_embedding_A[_NAME]), value(layer.lora_embedding_B[_NAME]), True
    else:
        a, b = (value(factor[_NAME].weight).flatten(1) for factor in (layer.lora_A, layer.lora_B))
        transposed = getattr(layer, "fan_in_fan_out", False)
    if isinstance(layer, lora.ParamWrapper) and layer.get_param().ndim == 3:
        a = a.unflatten(0, (layer.num_experts, -1))
        b = b.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
        transposed = getattr(base, "is_transposed", False)
    change.left, change.right = (a.mT, b.mT) if transposed else (b, a)
    change.scale = float(layer.scaling[_NAME])
    if layer.use_dora[_NAME]:
        norms = value(layer.lora_magnitude_vector[_NAME].weight)
        change.row_norms, change.column_norms = (None, norms) if transposed else (norms, None)


def _shown(text: str) -> str:
    return text.replace("base_model.model.", "").replace(f".{_NAME}", "")
