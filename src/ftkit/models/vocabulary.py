"""The two ends of the model: token embeddings and the output head, each rank holding a slice of the vocabulary."""

from typing import Any

import torch
from torch import Tensor, nn

from ftkit.adapters.lora import TokenRows
from ftkit.models.families import LOGIT_CAP, LOGIT_DIVISOR, LOGIT_MULTIPLIER
from ftkit.models.log_sum_exp import LogitRule, log_sum_exp_of_others
from ftkit.runtime.collectives import Group
from ftkit.runtime.device import matmul_dtype
from ftkit.runtime.shards import local


class VocabularyTable(nn.Module):
    """A frozen row for each token, but for those that `trained` replaces."""

    trained_ids: Tensor

    def __init__(self, weight: nn.Parameter, trained: TokenRows | None) -> None:
        super().__init__()
        self.weight, self.trained = weight, trained
        self.size = len(weight)  # TP may pad the table past this
        self.split_over = Group()
        self.register_buffer("trained_ids", torch.tensor(trained.ids if trained else (), dtype=torch.long), False)

    def local_rows(self) -> tuple[Tensor, int]:
        """This rank's rows, and the id of the first."""
        rows = local(self.weight)
        first = self.split_over.rank * len(rows)
        return rows[: max(0, self.size - first)], first

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's place among this rank's frozen rows, and whether it is really there."""
        rows, first = self.local_rows()
        here = (ids >= first) & (ids < first + len(rows))
        if self.trained is not None:
            here &= (ids[..., None] != self.trained_ids).all(-1)
        return torch.where(here, ids - first, 0), here


class TokenEmbedding(VocabularyTable):
    """Under TP it takes all the tokens and returns this rank's slice of them."""

    def __init__(self, embedding: Any, trained: TokenRows | None) -> None:
        super().__init__(embedding.weight, trained)
        self.scale = float(torch.as_tensor(getattr(embedding, "embed_scale", 1.0)).to(embedding.weight.dtype))

    def forward(self, input_ids: Tensor) -> Tensor:
        if self.trained is None and self.split_over.size == 1:
            embedded = nn.functional.embedding(input_ids, local(self.weight))
        else:
            places, here = self.find(input_ids)
            embedded = nn.functional.embedding(places, local(self.weight)).masked_fill(~here[..., None], 0)
            embedded = self.split_over.sum_and_split(embedded, dim=-2)
        if self.trained is not None:
            own_ids = input_ids.chunk(self.split_over.size, dim=-1)[self.split_over.rank]
            embedded = embedded + (own_ids[..., None] == self.trained_ids).to(embedded.dtype) @ local(self.trained.rows)
        return embedded if self.scale == 1 else embedded * self.scale


class OutputHead(VocabularyTable):
    """Log-probabilities of given tokens. The logits of the whole vocabulary never exist."""

    def __init__(self, head: Any, trained: TokenRows | None, config: Any) -> None:
        super().__init__(head.weight, trained)
        self.bias = head.bias
        scale = (getattr(config, LOGIT_MULTIPLIER, None) or 1.0) / (getattr(config, LOGIT_DIVISOR, None) or 1.0)
        self.rule = LogitRule(scale, getattr(config, LOGIT_CAP, None))

    def forward(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """[n, hidden] and [n] to [n] in float32. Under TP every rank gives and gets all n."""
        rows, first = self.local_rows()
        bias = None if self.bias is None else local(self.bias)
        places, here = self.find(labels)
        replaced = [token - first for token in (self.trained.ids if self.trained else ())]
        others = log_sum_exp_of_others(hidden, rows, bias, torch.where(here, places, -1), replaced, self.rule)
        own = _RowProducts.apply(hidden, local(self.weight), places) + (0 if bias is None else bias[places])
        # Two numbers a token are all that the ranks need from each other.
        shares = torch.stack([others, self.rule.apply(own).masked_fill(~here, 0)])
        others, own = self.split_over.gather(shares[None]).unbind(1)
        own = own.sum(0)
        if self.trained is not None:
            logits = self.rule.apply(hidden.float() @ local(self.trained.rows).float().t())
            is_label = labels[:, None] == self.trained_ids
            own = own + logits.masked_fill(~is_label, 0).sum(1)
            others = torch.cat([others, logits.masked_fill(is_label, -torch.inf).t()])
        # Setting the label against the rest keeps the gradient exact where its probability is near 1.
        return nn.functional.logsigmoid(own - others.logsumexp(0))

    def local_logits(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """For a few tokens: this rank's logits in float32, and the id of each column. Others' columns are -inf."""
        rows, first = self.local_rows()
        dtype, ids = matmul_dtype(rows), torch.arange(first, first + len(rows), device=hidden.device)
        bias = None if self.bias is None else local(self.bias)[: len(rows)].to(dtype)
        logits = self.rule.apply(nn.functional.linear(hidden.to(dtype), rows.to(dtype), bias).float())
        if self.trained is None:
            return logits, ids
        trained = self.rule.apply(hidden.float() @ local(self.trained.rows).float().t())
        elsewhere = torch.cat([~self.find(ids)[1], torch.full_like(self.trained_ids, self.split_over.rank).bool()])
        return torch.cat([logits, trained], 1).masked_fill(elsewhere, -torch.inf), torch.cat([ids, self.trained_ids])


class _RowProducts(torch.autograd.Function):
    """`hidden[i] · table[places[i]]` in float32, without keeping a copy of the rows for the backward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, table: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(table, places)
        return table[places].float().mul_(hidden).sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, places = ctx.saved_tensors
        return grad[:, None] * table[places], None, None
