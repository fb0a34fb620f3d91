"""The way of the weights, from a config to a sharded model with adapters."""

import torch

from ftkit.adapters.lora import Lora, adapters_of
from ftkit.adapters.peft_format import check_fit, load_from_peft
from ftkit.adapters.projection import Projection
from ftkit.checkpoint.adapter_files import StoredAdapter
from ftkit.checkpoint.base_weights import Weights, check_same_base, load_base_weights, start_trained_tokens
from ftkit.config.schema import LoraConfig
from ftkit.models import anatomy
from ftkit.models.attention.interface import take_over_attention
from ftkit.models.description import ModelDescription
from ftkit.models.experts import Experts
from ftkit.models.network import FastPath, Network
from ftkit.models.skeleton import build_skeleton
from ftkit.models.surgery import attach_adapters, keep_in_float32, pack_layers
from ftkit.models.vocabulary import OutputHead, TokenEmbedding
from ftkit.parallel import fsdp
from ftkit.parallel.buffers import allocate_parameters, copy_buffers
from ftkit.parallel.compilation import compile_blocks
from ftkit.parallel.graph_replay import prepare_for_replay
from ftkit.parallel.mesh import Meshes, group_of
from ftkit.parallel.placement import place
from ftkit.parallel.recomputation import enable_activation_checkpointing, require_embedding_gradients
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
) -> Network:
    """`start` is an adapter to continue from, or the seed of a new one. Without `weights`, no value is filled in."""
    # 1. The model on the meta device, with real buffers.
    model = build_skeleton(
        description.model_class, description.config, plan.dtype, "eager" if plan.fast else plan.attention
    )
    decoder, head = anatomy.decoder_path(model), anatomy.path_of(model, model.get_output_embeddings())
    regions, towers = anatomy.tensor_regions(model, description.family), anatomy.tower_paths(model, decoder)
    blocks = {path: model.get_submodule(path) for path in anatomy.shardable_blocks(model) if path not in towers}
    text_blocks = [block for path, block in blocks.items() if not any(anatomy.inside(path, each) for each in towers)]
    fast = None
    if plan.fast:
        reaches = take_over_attention(model.get_submodule(decoder), description.family)
        gathers = bool(plan.compile) and (plan.packing.share_prefixes or plan.layout.cp > 1)
        fast = FastPath(decoder, head, plan.attention, reaches, plan.longest, plan.most_spans, gathers)
    network = Network(model, device, plan.dtype, fast, towers, cp=group_of(meshes.cp), tp=group_of(meshes.tp))

    # 2. Adapters.
    ties = anatomy.tied_names(model)
    attach_adapters(model, description, plan.targets, lora, plan.fast)
    in_float32 = keep_in_float32(model, plan.dtype, towers)
    if isinstance(start, StoredAdapter):
        check_fit(model, {key: tuple(tensor.shape) for key, tensor in start.tensors.items()}, start.where)

    # 3. Base weights and adapters, placed from one table. Then each rank's part of a matrix may shrink to four bits.
    place(model, regions, description.family, meshes)
    for experts in model.modules():
        if isinstance(experts, Experts) and plan.grouped_kernel:
            experts.use_kernel_if_any(device, plan.dtype)
    pack_layers(model, plan.targets)

    # 4, 5. Compile each block, and recompute it. With the hook, the first block needs no graph of its own.
    if plan.compile:
        compile_blocks(text_blocks, plan)
        require_embedding_gradients(model)
    if plan.recomputation and not (plan.compile and plan.recomputation == "selective"):  # the compiler's job
        mode = "full" if plan.recomputation is True else plan.recomputation
        enable_activation_checkpointing(model, mode, blocks=list(blocks.values()))

    # 6, 7. Buffers to the device; then FSDP on each block, each tower and the root.
    copy_buffers(model, device)
    units = [*blocks.values(), *(model.get_submodule(path) for path in towers)]
    # A model casts pixels to the dtype that it finds in a tower, which is float32 in the shards of what is trained.
    fsdp.shard(network, units, plan, meshes, casting=units[len(blocks) :] if plan.targets.saved else ())
    if plan.compile == "reduce-overhead" and plan.keep_gathered:
        prepare_for_replay(model.get_submodule(decoder), text_blocks, device, plan.dtype)

    # 8, 9. Each rank reads its own slices; then the adapters' values.
    allocate_parameters(network, torch.device("cpu") if plan.layout.cpu_offload else device)
    if weights is not None:
        load_base_weights(model, weights, in_float32, ties, device)
        if isinstance(start, StoredAdapter):
            check_same_base(start.base, weights, ties, start.where)
            load_from_peft(model, start.tensors)
        else:
            start_trained_tokens(model, weights, ties)
            _start_adapters(network, start, lora.use_dora)
    fsdp.prime([unit for unit in units if unit not in text_blocks])

    # 10. Verify. The first step checks that gradients arrive.
    verify_model(model, device)
    return network


@torch.no_grad()
def _start_adapters(network: Network, seed: int, use_dora: bool) -> None:
    loras = [each for each in adapters_of(network) if isinstance(each, Lora)]
    for adapter in loras:
        for name, whole in adapter.initial_values(seed).items():
            fill(adapter.get_parameter(name), whole)
    for module in fsdp.gathered_in_turn(network) if use_dora and loras else ():
        if isinstance(module, Projection | TokenEmbedding | OutputHead):
            module.start_magnitudes()
