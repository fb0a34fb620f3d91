"""Preference pairs for a tiny model with a tokenizer, and TRL's DPO trainer as their oracle. It imports no ftkit."""

from types import SimpleNamespace

import datasets
import peft
import torch
import transformers
import trl

from tests.support import oracle

_QUESTIONS = ["Why?", "Why not?", "Is it far?", "Is it far to go?", "Hm", "Which of the two?", "Why?"]
_ANSWERS = ["Yes.", "Yes, a long way.", "No", "Because it rains.", "It is.", "The left", "Ask me later, please."]
# Seven, so that the second step is short and the third sees its pairs again. Some answers begin alike.
PAIRS = [
    {
        "prompt": [{"role": "user", "content": question}],
        "chosen": [{"role": "assistant", "content": _ANSWERS[index]}],
        "rejected": [{"role": "assistant", "content": _ANSWERS[(index + 1) % 7]}],
    }
    for index, question in enumerate(_QUESTIONS)
]
# Nothing follows the end of a turn, since TRL would train on it and ftkit would not.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def trl_outcome(base, adapter, folder, steps, batch_size, **options):
    """With the settings of `oracle.train`. Also TRL's log of each step."""
    settings = {"per_device_train_batch_size": batch_size, "gradient_checkpointing": False} | options
    arguments = trl.DPOConfig(
        output_dir=str(folder),
        max_steps=steps,
        learning_rate=1e-2,
        adam_epsilon=1e-4,
        weight_decay=0.1,
        max_grad_norm=0.5,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        bf16=False,
        router_aux_loss_coef=0.0,
        **settings,
    )
    model = oracle.load_adapted(base, adapter, is_trainable=True)
    tokenizer, pairs = transformers.AutoTokenizer.from_pretrained(base), datasets.Dataset.from_list(PAIRS)
    trainer = trl.DPOTrainer(model, args=arguments, train_dataset=pairs, processing_class=tokenizer)
    trainer.train()
    log = [line for line in trainer.state.log_history if "loss" in line]
    tensors = {key: each.detach().clone() for key, each in peft.get_peft_model_state_dict(model).items()}
    return oracle.Outcome([line["loss"] for line in log], [line["grad_norm"] for line in log], tensors), log


def smoothed_loss(base, adapter, beta, smoothing):
    """For `oracle.train`, from the formula: TRL's sigmoid loss has no label smoothing."""
    reference, tokenizer = oracle.load_adapted(base, adapter), transformers.AutoTokenizer.from_pretrained(base)

    def gain(model, pair, side):
        ids = tokenizer.apply_chat_template(pair["prompt"] + pair[side], return_dict=False)
        prompt = len(tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True, return_dict=False))
        row = {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}
        return oracle.summed_loss(reference, row) - oracle.summed_loss(model, row)

    def step_loss(model, pairs):
        margins = beta * torch.stack([gain(model, pair, "chosen") - gain(model, pair, "rejected") for pair in pairs])
        return torch.nn.functional.binary_cross_entropy_with_logits(margins, torch.full_like(margins, 1 - smoothing))

    return step_loss


def reference_free_loss(base, kind, beta=0.1, gamma=0.5, smoothing=0.0, on_prompt=False):
    """For `oracle.train`: the loss functions of TRL's ORPO and CPO trainers, on one answer at a time."""
    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    trainer = SimpleNamespace(beta=beta, simpo_gamma=gamma, label_smoothing=smoothing, loss_type=kind, alpha=0.0)
    trainer.accelerator = SimpleNamespace(device="cpu")

    def row(pair, side, whole=False):
        ids = tokenizer.apply_chat_template(pair["prompt"] + pair[side], return_dict=False)
        prompt = len(tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True, return_dict=False))
        return {"input_ids": ids, "labels": ids if whole else [-100] * prompt + ids[prompt:]}

    def step_loss(model, pairs):
        chosen, rejected = (
            torch.stack([-oracle.next_token_loss(model, [row(pair, side)]) for pair in pairs])
            for side in ("chosen", "rejected")
        )
        if kind == "simpo":
            return CPOTrainer.cpo_loss(trainer, chosen, rejected)[0].mean()
        supervised = oracle.next_token_loss(model, [row(pair, "chosen", on_prompt) for pair in pairs])
        return supervised - ORPOTrainer.odds_ratio_loss(trainer, chosen, rejected)[0].mean()

    return step_loss
