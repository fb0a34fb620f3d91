"""Masked language modelling and distillation as `oracle.train` takes them, with whole logits."""

import random

import torch

from tests.support import oracle
from tests.support.cases import standard_rows


def masked_rows():
    """Their labels differ from their tokens, and some have one on the first token."""
    numbers, rows = random.Random(0), standard_rows()
    for index, row in enumerate(rows):
        hidden = {index % 3, *numbers.sample(range(len(row["input_ids"])), 2)}
        row["labels"] = [token if place in hidden else -100 for place, token in enumerate(row["input_ids"])]
        row["input_ids"] = [4 if place in hidden else token for place, token in enumerate(row["input_ids"])]
    rows[0]["input_ids"][7] = 5  # RoBERTa's padding id
    return rows


def masked_loss(model, rows):
    counts = [sum(label != -100 for label in row["labels"]) for row in rows]
    losses = [model(**{name: torch.tensor([values]) for name, values in row.items()}).loss for row in rows]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def distillation_loss(teacher, ratio, temperature):
    frozen = oracle.load_base(teacher).requires_grad_(False)

    def divergence(model, row):
        ids, labelled = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:]) != -100
        ours, theirs = (each(input_ids=ids).logits[0, :-1][labelled] / temperature for each in (model, frozen))
        return torch.nn.functional.kl_div(ours.log_softmax(1), theirs.softmax(1), reduction="sum")

    def step_loss(model, rows):
        soft = temperature**2 * sum(divergence(model, row) for row in rows) / oracle.label_count(rows)
        return ratio * soft + (1 - ratio) * oracle.next_token_loss(model, rows)

    return step_loss
