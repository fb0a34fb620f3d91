"""Images on their way through a model's own vision encoder and projector, into the embeddings of a micro-batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from ftkit.batch import Images
from ftkit.errors import UserError
from ftkit.runtime.device import to_device


def prepare_encoders(model: Any, towers: list[str], dtype: torch.dtype, fast: bool) -> None:
    for tower in map(model.get_submodule, towers):
        if not isinstance(tower, PreTrainedModel):
            tower.register_forward_hook(_without_views)
            continue
        tower.forward = partial(_encode, tower, tower.forward, type(tower), dtype)
        # The fast path builds the model with eager attention, which would keep every pair of patches.
        if fast and tower._supports_sdpa:
            tower.config._attn_implementation_internal = "sdpa"


def _without_views(_: Any, __: Any, output: Any) -> Any:
    """An adapted projector returns a view, and FSDP warns of each one that leaves a unit."""
    return output.clone() if isinstance(output, Tensor) and output._is_view() else output


def _encode(
    encoder: Any, forward: Callable[..., Any], kind: type, dtype: torch.dtype, *args: Any, **kwargs: Any
) -> Any:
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
    """Roughly, how many activations of the vision encoder exist at once for each token that stands for an image."""
    vision = config.vision_config
    side = getattr(config, "scale_factor", None) or getattr(config, "spatial_merge_size", None)
    patches = (side or 1 / getattr(vision, "pixel_shuffle_ratio", 1)) ** 2
    block, layers = 8 * vision.hidden_size + 2 * vision.intermediate_size, vision.num_hidden_layers
    kept = 0 if not learns else layers * vision.hidden_size + block if recomputed else layers * block
    return float(patches * (kept + block + 12 * vision.patch_size**2))  # the last term is the pixels and their mask


def embed_with_images(model: Any, ids: Tensor, images: Images, tokens: range) -> Tensor:
    """[1, len(tokens), hidden]. `ids` go to the token embedding, which under TP returns only this rank's `tokens`.

    Each rank encodes the images that reach into its own tokens. One that has none encodes a blank and uses no row of
    it, so that all ranks gather the same weights and reduce the same gradients.
    """
    inputs, places = images.inputs(tokens)
    sent = {name: to_device(tensor, ids.device) for name, tensor in inputs.items()}
    output = model.get_image_features(**sent, return_dict=True).pooler_output
    features = torch.cat([each.flatten(0, -2) for each in ([output] if isinstance(output, Tensor) else output)])
    if len(features) != len(places):
        raise UserError(
            f"The vision encoder gives {len(features):,} features for {len(places):,} image tokens. "
            "Check dataset.processor_kwargs, and that the processor's files are the model's own."
        )
    rows = np.flatnonzero((places >= tokens.start) & (places < tokens.stop))
    taken, targets = (to_device(torch.from_numpy(each), ids.device) for each in (rows, places[rows] - tokens.start))
    embedded = model.get_input_embeddings()(ids[None])
    return embedded.index_copy(1, targets, features.index_select(0, taken).to(embedded.dtype)[None])
