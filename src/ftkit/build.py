"""The way of the weights, from a config to a sharded model with adapters."""

import torch

from ftkit.adapters.lora import Lora, adapters_of
from ftkit.adapters.peft_format import check_fit, load_from_peft
from ftkit.checkpoint.adapter_files import StoredAdapter
from ftkit.checkpoint.base_weights import Weights, load_base_weights, start_trained_tokens
from ftkit.config.schema import LoraConfig
from ftkit.models import anatomy
from ftkit.models.attention.interface import take_over_attention
from ftkit.models.description import ModelDescription
from ftkit.models.experts import Experts
from ftkit.models.network import FastPath, Network
from ftkit.models.skeleton import build_skeleton
from ftkit.models.surgery import attach_adapters, keep_in_float32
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
    weights: Weights,
    lora: LoraConfig,
    plan: Plan,
    meshes: Meshes,
    device: torch.device,
    start: StoredAdapter | int,
) -> Network:
    """`start` is an adapter to continue from, or the seed of a new one."""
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
    attach_adapters(model, description, plan.targets, lora, plan.fast)
    in_float32 = keep_in_float32(model, plan.dtype, towers)
    if isinstance(start, StoredAdapter):
        check_fit(model, {key: tuple(tensor.shape) for key, tensor in start.tensors.items()}, start.where)

    # 3. Base weights and adapters, placed from one table.
    place(model, regions, description.family, meshes)
    for experts in model.modules():
        if isinstance(experts, Experts) and plan.grouped_kernel:
            experts.use_kernel_if_any(device, plan.dtype)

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
    fsdp.shard(network, units, plan, meshes)
    if plan.compile == "reduce-overhead" and plan.keep_gathered:
        prepare_for_replay(model.get_submodule(decoder), text_blocks, device, plan.dtype)

    # 8. Each rank reads its own slices.
    allocate_parameters(network, torch.device("cpu") if plan.layout.cpu_offload else device)
    load_base_weights(model, weights, in_float32)

    # 9. The adapters' values.
    if isinstance(start, StoredAdapter):
        load_from_peft(model, start.tensors)
    else:
        start_trained_tokens(model, weights)
        for adapter in (each for each in adapters_of(model) if isinstance(each, Lora)):
            for name, whole in adapter.initial_values(start).items():
                fill(adapter.get_parameter(name), whole)
    fsdp.prime([unit for unit in units if unit not in text_blocks])

    # 10. Verify. The first step checks that gradients arrive.
    verify_model(model, device)
    return network
