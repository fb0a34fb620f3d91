"""Building the model that trains: meta device, adapters, TP and EP, compile, FSDP, and then the weights."""

import torch
from torch import nn

from ftkit.adapters.lora import Lora, adapters_of
from ftkit.adapters.peft_format import check_fit, load_from_peft
from ftkit.adapters.projection import Projection
from ftkit.checkpoint.adapter_files import StoredAdapter
from ftkit.checkpoint.base_weights import Weights, check_same_base, load_base_weights, start_trained_tokens
from ftkit.checkpoint.new_head import new_head_values, with_head
from ftkit.config.schema import LoraConfig
from ftkit.models import anatomy
from ftkit.models.attention import take_over_attention
from ftkit.models.description import ModelDescription
from ftkit.models.experts import Experts
from ftkit.models.families import bidirectional_image_layers
from ftkit.models.network import FastPath
from ftkit.models.surgery import attach_adapters, keep_in_float32, quantise_layers
from ftkit.models.vision import has_m_rope
from ftkit.models.vocabulary import OutputHead, TokenEmbedding
from ftkit.parallel import fsdp
from ftkit.parallel.buffers import allocate_parameters, copy_buffers
from ftkit.parallel.compilation import compile_blocks
from ftkit.parallel.mesh import Meshes, group_of
from ftkit.parallel.network import ParallelNetwork
from ftkit.parallel.placement import place
from ftkit.parallel.recomputation import enable_activation_checkpointing, require_embedding_gradients
from ftkit.parallel.resident import bind_frozen, replicate
from ftkit.parallel.tiling import tile, tileable
from ftkit.parallel.trainable import Trainable
from ftkit.parallel.verification import verify_model
from ftkit.plan.plan import Plan
from ftkit.runtime.shards import fill


def build(
    description: ModelDescription,
    weights: Weights | None,
    lora: LoraConfig,
    plan: Plan,
    meshes: Meshes,
    device: torch.device,
    start: StoredAdapter | int,
) -> ParallelNetwork:
    """Build this rank's part of a model with adapters, as the plan says. Every rank must call it.

    `start` is an adapter to continue from, or the seed of a new one. Without `weights`, as in `ftkit plan`, the tensors
    are allocated and not filled. Nothing is allocated before the model is sharded, so no rank holds more than its part.
    """
    # 1. The model on the meta device, with real buffers.
    model = description.skeleton(plan.dtype, "eager" if plan.fast else plan.attention)
    decoder, head = anatomy.decoder_path(model), anatomy.output_path(model)
    regions, towers = anatomy.tensor_regions(model, description.family), anatomy.tower_paths(model, decoder)
    blocks = {path: model.get_submodule(path) for path in anatomy.shardable_blocks(model) if path not in towers}
    text_blocks = [block for path, block in blocks.items() if not any(anatomy.inside(path, each) for each in towers)]
    fast = _fast_path(model, description, plan, decoder, head) if plan.fast else None
    network = ParallelNetwork(model, device, plan.dtype, fast, towers, cp=group_of(meshes.cp), tp=group_of(meshes.tp))
    network.plan, network.meshes = plan, meshes

    # 2. The adapters, also on the meta device.
    ties = anatomy.tied_names(model)
    attach_adapters(model, description, plan.targets, lora, plan.fast)
    in_float32 = keep_in_float32(model, plan.dtype, towers)
    if isinstance(start, StoredAdapter) and weights is not None:
        start = with_head(start, model, weights)
    if isinstance(start, StoredAdapter):
        check_fit(model, {key: tuple(tensor.shape) for key, tensor in start.tensors.items()}, start.where)

    # 3. Tensor and expert parallelism. Quantisation comes after it, and applies to each rank's part of a matrix.
    place(model, regions, description.family, meshes)
    for experts in model.modules():
        if isinstance(experts, Experts) and plan.grouped_kernel:
            experts.use_kernel_if_any(device, plan.dtype)
    quantise_layers(model, description, plan.targets)

    # 4. Compile, tiling and activation checkpointing. Compiled attention fuses its own norms, so they need no tiles.
    tiled = list(tileable(model.get_submodule(decoder), not plan.compile)) if plan.tile_tokens else []
    if plan.compile:
        compile_blocks(model.get_submodule(decoder), text_blocks, tiled, plan)
        model.get_submodule(head).compiles = True
        require_embedding_gradients(model)  # then the first block's input is like the others', and shares their graph
    for module in tiled:
        tile(module, plan.tile_tokens // plan.layout.tp)
    if plan.recomputation and not (plan.compile and plan.recomputation == "selective"):  # the compiler's job
        mode = "full" if plan.recomputation is True else plan.recomputation
        enable_activation_checkpointing(model, mode, blocks=list(blocks.values()))

    # 5. `Trainable` takes over what is trained, and FSDP the frozen weights that are not resident.
    copy_buffers(model, device)
    units = [*blocks.values(), *(model.get_submodule(path) for path in towers)]
    replicate(model, set(model.parameters()) - fsdp.sharded_parameters(units, plan), meshes)
    network.trainable = Trainable(model, plan, meshes, device)
    resident = set(model.parameters()) - fsdp.sharded_parameters(units, plan)
    fsdp.shard(network, units, resident, plan, meshes)
    fsdp.prefetch_in_order(text_blocks)

    # 6. Each rank allocates and loads its own shards. Then the layers get plain tensors in place of DTensors.
    shards_on = torch.device("cpu") if plan.layout.cpu_offload else device
    allocate_parameters(network, lambda parameter: device if parameter in resident else shards_on)
    if weights is not None:
        new = new_head_values(model, weights, 0 if isinstance(start, StoredAdapter) else start)
        load_base_weights(model, weights, in_float32, ties, device, new)
        if isinstance(start, StoredAdapter):
            check_same_base(start.base, weights, ties, start.where)
            load_from_peft(model, start.tensors)
        else:
            start_trained_tokens(model, weights, ties)
            _start_factors(model, start)
    bind_frozen(model, resident)
    network.trainable.bind()
    if weights is not None and not isinstance(start, StoredAdapter) and lora.use_dora:
        _start_magnitudes(network)

    verify_model(model, device)  # the first step also checks that gradients arrive
    return network


def _fast_path(model: nn.Module, description: ModelDescription, plan: Plan, decoder: str, head: str) -> FastPath:
    """Route the decoder's attention to ftkit's backend, and return what `Network` needs to run packed batches."""
    family, image_layers = description.family, bidirectional_image_layers(description.config)
    # With images, some micro-batches repeat keys and others do not.
    keys_vary = plan.packing.share_prefixes or plan.layout.cp > 1 or (plan.has_images and bool(image_layers))
    return FastPath(
        decoder,
        head,
        take_over_attention(model.get_submodule(decoder), family, plan.attention, plan.wide_attention, image_layers),
        plan.longest,
        plan.most_spans,
        always_gather=bool(plan.compile) and keys_vary,
        complex_rope=family.complex_rope,
        convolution_widths=tuple({layer.width for layer in description.recurrent}),
        scan=plan.scan,
        m_rope=has_m_rope(model, decoder),
    )


@torch.no_grad()
def _start_factors(model: nn.Module, seed: int) -> None:
    """Initialise each LoRA factor from the seed and its name, so that its values are the same on every layout."""
    for adapter in (each for each in adapters_of(model) if isinstance(each, Lora)):
        for name, whole in adapter.initial_values(seed).items():
            fill(adapter.tensors()[name], whole)


@torch.no_grad()
def _start_magnitudes(network: ParallelNetwork) -> None:
    """Initialise DoRA's magnitudes to the base weights' norms, so that the adapter changes nothing at step 0."""
    network.trainable.refresh()
    for module in fsdp.gathered_in_turn(network):
        if isinstance(module, Projection | TokenEmbedding | OutputHead):
            for adapter, lengths in module.starting_magnitudes():
                fill(adapter.tensors()["magnitude"], lengths)
    network.trainable.values_changed()
