"""Images on their way through a model's own vision encoder and projector, into the embeddings of a micro-batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from ftkit.batch import Batch, Images
from ftkit.config.adapter_defaults import PROJECTOR
from ftkit.errors import UserError
from ftkit.models.anatomy import block_paths
from ftkit.runtime.device import to_device


def prepare_encoders(model: Any, towers: list[str], dtype: torch.dtype, fast: bool) -> None:
    """Make the towers take inputs of any dtype, run under FSDP, and stay out of the backward pass where frozen."""
    for tower in map(model.get_submodule, towers):
        if not isinstance(tower, PreTrainedModel):
            tower.register_forward_hook(_without_views)
            continue
        tower.forward = partial(_encode, tower, tower.forward, type(tower), dtype)
        if any(PROJECTOR.search(name) for name, _ in tower.named_children()):  # as in Qwen's
            tower.get_submodule(block_paths(tower)[0]).register_forward_pre_hook(partial(_detach_if_frozen, tower))
        # The fast path builds the model with eager attention, which would keep every pair of patches.
        if fast and tower._supports_sdpa:
            tower.config._attn_implementation_internal = "sdpa"


def _detach_if_frozen(tower: Any, _: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Keep the backward pass out of the blocks of an encoder in which only the projector learns."""
    learns = any(each.requires_grad and not PROJECTOR.search(name) for name, each in tower.named_parameters())
    return args if learns else tree_map_only(Tensor, Tensor.detach, args)


def _without_views(_: Any, __: Any, output: Any) -> Any:
    """Copy an output that is a view.

    An adapted projector returns a view, and FSDP warns of each one that leaves a unit.
    """
    return output.clone() if isinstance(output, Tensor) and output._is_view() else output


def _encode(
    encoder: Any, forward: Callable[..., Any], kind: type, dtype: torch.dtype, *args: Any, **kwargs: Any
) -> Any:
    """Call an encoder's `forward` on inputs of the run's dtype, with gradients only if it has something to learn."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    # The hooks on embeddings would otherwise send a backward pass through a frozen encoder.
    learns = any(parameter.requires_grad for parameter in encoder.parameters())
    # FSDP gives a module a new class, and transformers finds the layers' outputs that LLaVA reads by the class's name.
    sharded, encoder.__class__ = type(encoder), kind
    try:
        with torch.set_grad_enabled(learns and torch.is_grad_enabled()):
            return forward(*tree_map_only(Tensor, cast, args), **tree_map_only(Tensor, cast, kwargs))
    finally:
        encoder.__class__ = sharded


def kept_per_image_token(config: Any, learns: bool, recomputed: bool) -> float:
    """Estimate how many activations of the vision encoder exist at once for each image token."""
    vision = config.vision_config
    if hasattr(vision, "mm_embed_dim"):  # Gemma 4 12B embeds its patches with a few layers, and has no encoder
        return float(4 * (3 * vision.model_patch_size**2 + vision.mm_embed_dim))
    width = getattr(vision, "embed_dim", vision.hidden_size)
    layers = getattr(vision, "depth", None) or vision.num_hidden_layers
    block = 8 * width + 2 * getattr(vision, "intermediate_size", 4 * width)
    kept = 0 if not learns else layers * width + block if recomputed else layers * block
    pixels = 12 * vision.patch_size**2  # with their mask
    return float(_patches_per_token(config) * (kept + block + pixels))


def _patches_per_token(config: Any) -> float:
    vision = config.vision_config
    if tokens := getattr(config, "mm_tokens_per_image", None):
        return float((vision.image_size // vision.patch_size) ** 2 / tokens)
    keys = ("scale_factor", "spatial_merge_size", "pooling_kernel_size")
    sides = (getattr(part, key, None) for part in (config, vision) for key in keys)
    return float(next(filter(None, sides), 1 / getattr(vision, "pixel_shuffle_ratio", 1)) ** 2)


def has_m_rope(model: Any, decoder: str) -> bool:
    """Whether the model gives an image's tokens positions in a grid, as Qwen's do."""
    rotary = getattr(model.get_submodule(decoder), "rotary_emb", None)
    return hasattr(rotary, "mrope_section") and hasattr(model.base_model, "get_rope_index")


def with_padding_for_images(model: Any, batch: Batch) -> Tensor:
    """Return `input_ids` with the padding token in the place of image tokens.

    Gemma 4 gives them that token's per-layer embeddings, and some models' tables have no row for the image token.
    """
    ids = batch.input_ids.clone()
    for run in batch.image_runs:
        ids[run.start : run.stop] = max(0, model.config.get_text_config().pad_token_id or 0)
    return ids


def embed_with_images(model: Any, ids: Tensor, images: Images, tokens: np.ndarray) -> dict[str, Any]:
    """Return the decoder's arguments: `inputs_embeds` [1, len(tokens), hidden], and any deepstack features.

    `ids` go to the token embedding, which under TP returns only this rank's `tokens`, rising indices into the
    micro-batch. Each rank encodes the images that reach into its own tokens. One that has none encodes a blank and uses
    no row of it, so that all ranks gather the same weights and reduce the same gradients.
    """

    def send(values: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values), ids.device)

    inputs, places = images.inputs(tokens)
    sent = {name: to_device(tensor, ids.device) for name, tensor in inputs.items()}
    output = model.get_image_features(**sent, return_dict=True)
    features = _rows(output.pooler_output)
    if len(features) != len(places):
        raise UserError(
            f"The vision encoder gives {len(features):,} features for {len(places):,} image tokens. "
            "Check dataset.processor_kwargs, and that the processor's files are the model's own."
        )
    rows = np.flatnonzero(np.isin(places, tokens))
    taken, targets = send(rows), send(tokens.searchsorted(places[rows]))
    embedded = model.get_input_embeddings()(ids[None])
    own_features = features.index_select(0, taken).to(embedded.dtype)
    arguments: dict[str, Any] = {"inputs_embeds": embedded.index_copy(1, targets, own_features[None])}
    # Qwen3-VL adds features from inside the encoder to the image tokens after each of its first blocks.
    if deepstack := getattr(output, "deepstack_features", None):
        arguments["deepstack_visual_embeds"] = [_rows(each).index_select(0, taken) for each in deepstack]
        arguments["visual_pos_masks"] = send(np.isin(tokens, places)[None])
    return arguments


def _rows(features: Any) -> Tensor:
    """Flatten one tensor of features, or one for each image, to [features, hidden]."""
    return torch.cat([each.flatten(0, -2) for each in ([features] if isinstance(features, Tensor) else features)])
