"""The independent oracle: plain transformers and PEFT, in one process, one example at a time. It imports no ftkit."""

from dataclasses import dataclass

import peft
import torch
import transformers

from tests.support.zoo import model_class

_NEVER = ("router", "gate", "shared_expert_gate", "lm_head", "embed_out", "dt_proj")


@dataclass
class Outcome:
    losses: list
    grad_norms: list
    adapter: dict


def load_base(folder, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(folder)
    options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    return model_class(config).from_pretrained(folder, **options)


def write_random_adapter(base, folder, rank=4, **options):
    """On every projection of the language model and its experts, with a B that is not zero."""
    model = load_base(base)
    linears = [
        name
        for name, module in model.named_modules()
        if (isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D")
        and name.rpartition(".")[2] not in _NEVER
        and not any(
            word in name for word in ("vision", "visual", ".router.", "projector", "mixer.out_proj", "mamba.out_proj")
        )
        and name.startswith(f"{model.base_model_prefix}." if not model.can_generate() else "")
    ]
    experts = [name for name, each in model.named_parameters() if each.ndim == 3 and ".experts." in name]
    settings = {"r": rank, "lora_alpha": 2 * rank, "target_modules": linears, "target_parameters": experts or None}
    wrapped = peft.get_peft_model(model, peft.LoraConfig(**(settings | options)))
    torch.manual_seed(1)
    with torch.no_grad():
        for name, parameter in wrapped.named_parameters():
            if "lora_" in name:
                parameter.normal_(std=0.08)
    wrapped.save_pretrained(folder)


def load_adapted(base, adapter, **options):
    return peft.PeftModel.from_pretrained(load_base(base), adapter, **options)


def summed_loss(model, row):
    logits = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0].float()
    return torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(row["labels"][1:]), reduction="sum")


def label_count(rows):
    return sum(label != -100 for row in rows for label in row["labels"][1:])


def next_token_loss(model, rows):
    return sum(summed_loss(model, row) for row in rows) / label_count(rows)


@torch.no_grad()
def mean_loss(model, rows):
    return sum(summed_loss(model.eval(), row).item() for row in rows) / label_count(rows)


def train(
    base,
    adapter,
    rows,
    steps,
    batch_size,
    optimizer="adamw",
    lr=1e-2,
    max_grad_norm=0.5,
    weight_decay=0.1,
    step_loss=None,
    model=None,
):
    """Rows in file order, at a constant rate. `step_loss(model, rows)` takes the place of the next-token loss."""
    model = (model or load_adapted(base, adapter, is_trainable=True)).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # With the default epsilon, AdamW turns the rounding in a gradient near zero into a whole step.
    kind = {"adamw": lambda *a, **k: torch.optim.AdamW(*a, eps=1e-4, **k), "sgd": torch.optim.SGD}[optimizer]
    stepper = kind(parameters, lr=lr, weight_decay=weight_decay)
    batches = [rows[first : first + batch_size] for first in range(0, len(rows), batch_size)]
    outcome = Outcome([], [], {})
    for step in range(steps):
        batch = batches[step % len(batches)]
        loss = (step_loss or next_token_loss)(model, batch)
        loss.backward()
        outcome.losses.append(loss.item())
        outcome.grad_norms.append(torch.nn.utils.clip_grad_norm_(parameters, max_grad_norm or float("inf")).item())
        stepper.step()
        stepper.zero_grad()
    outcome.adapter = {key: each.detach().clone() for key, each in peft.get_peft_model_state_dict(model).items()}
    return outcome
