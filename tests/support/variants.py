"""Oracles for the adapter's variants and for four-bit bases: PEFT and bitsandbytes. It imports no ftkit."""

import dataclasses

import peft
import torch

from tests.support import oracle
from tests.support.cases import BATCH_SIZE, STEPS

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def write_adapter(base, folder, **options):
    """Everything that it trains is away from its first value."""
    settings = {"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS} | options
    torch.manual_seed(1)
    wrapped = peft.get_peft_model(oracle.load_base(base), peft.LoraConfig(**settings))
    with torch.no_grad():
        for name, parameter in wrapped.named_parameters():
            if "lora_embedding_B" in name:
                parameter.normal_(std=0.08)
            elif parameter.requires_grad:
                parameter.add_(0.08 * torch.randn_like(parameter))
    wrapped.save_pretrained(folder)
    return folder


def expected(base, adapter, rows, **options):
    """Without the frozen embeddings, which PEFT saves beside an adapter on them."""
    outcome = oracle.train(base, adapter, rows, STEPS, BATCH_SIZE, **options)
    frozen = (".base_layer.weight", ".base_layer.bias")
    return dataclasses.replace(outcome, adapter={k: v for k, v in outcome.adapter.items() if not k.endswith(frozen)})


def write_dequantised(base, folder, but=()):
    """The model with each matrix of its language model's blocks quantised and dequantised by bitsandbytes."""
    from bitsandbytes import functional

    model = oracle.load_base(base)
    skipped = (
        "embed",
        "wte",
        "wpe",
        "head",
        "router",
        ".gate.",
        "vision",
        "projector",
        "bias",
        "conv1d",
        "conv.conv",
        "mixer.out_proj",
        "visual",
        "shared_expert_gate",
        "A_log",
        *but,
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim >= 2 and not any(word in name for word in skipped):
                packed = functional.quantize_4bit(parameter.detach().flatten(), blocksize=64, quant_type="nf4")
                parameter.copy_(functional.dequantize_4bit(*packed).view(parameter.shape))
    model.save_pretrained(folder)
    return folder
