"""The two ends of the model: token embeddings and the output head, each rank holding a slice of the vocabulary."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from ftkit.adapters import dora
from ftkit.adapters.lora import Lora, TokenRows
from ftkit.models.families import LOGIT_CAP, LOGIT_DIVISOR, LOGIT_MULTIPLIER
from ftkit.models.learning_head import Columns, Inputs, logits_of, others_and_own
from ftkit.models.log_sum_exp import LogitRule, log_sum_exp_of_others
from ftkit.runtime.collectives import Group
from ftkit.runtime.device import matmul_dtype
from ftkit.runtime.shards import local


class VocabularyTable(nn.Module):
    """A row for each token, but for those that `trained` replaces. A table with such rows is otherwise frozen."""

    trained_ids: Tensor

    def __init__(self, weight: nn.Parameter, trained: TokenRows | None, lora: Lora | None = None) -> None:
        super().__init__()
        self.weight, self.trained, self.lora = weight, trained, lora
        self.stored_size = len(weight)  # a table that is trained whole grows past this for added tokens
        self.size = len(weight)  # TP may pad a frozen table past this
        self.split_over = Group()
        self.register_buffer("trained_ids", torch.tensor(trained.ids if trained else (), dtype=torch.long), False)

    def local_rows(self) -> tuple[Tensor, int]:
        """This rank's rows, and the id of the first."""
        rows = local(self.weight)
        first = self.split_over.rank * -(-self.size // self.split_over.size)
        return rows[: max(0, self.size - first)], first

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's place among this rank's rows, and whether it is really there."""
        rows, first = self.local_rows()
        here = (ids >= first) & (ids < first + len(rows))
        if self.trained is not None:
            here &= (ids[..., None] != self.trained_ids).all(-1)
        return torch.where(here, ids - first, 0), here


class TokenEmbedding(VocabularyTable):
    """Under TP it takes all the tokens and returns this rank's slice of them."""

    def __init__(self, embedding: Any, trained: TokenRows | None, lora: Lora | None = None) -> None:
        super().__init__(embedding.weight, trained, lora)
        self.scale = float(torch.as_tensor(getattr(embedding, "embed_scale", 1.0)).to(embedding.weight.dtype))
        self.num_embeddings, self.embedding_dim = embedding.weight.shape
        self.padding_idx = getattr(embedding, "padding_idx", None)  # a row that gets no gradient

    def forward(self, input_ids: Tensor) -> Tensor:
        if self.trained is None and self.split_over.size == 1:
            embedded = nn.functional.embedding(input_ids, local(self.weight), self.padding_idx)
        else:
            places, here = self.find(input_ids)
            embedded = nn.functional.embedding(places, local(self.weight), self._local_padding())
            embedded = self.split_over.sum_and_split(embedded.masked_fill(~here[..., None], 0), dim=-2)
        own_ids = input_ids.chunk(self.split_over.size, dim=-1)[self.split_over.rank]
        if self.trained is not None:
            embedded = embedded + (own_ids[..., None] == self.trained_ids).to(embedded.dtype) @ local(self.trained.rows)
        if (lora := self.lora) is not None:
            low = nn.functional.embedding(own_ids, local(lora.A).t(), self.padding_idx)
            embedded = embedded + lora.scale * low @ local(lora.B).t()
            if lora.magnitude is not None:
                lengths = self._lengths(lora)
                growth = dora.growth(dora.on_device(lora.magnitude, lengths.device), lengths)
                embedded = torch.addcmul(embedded, embedded, growth.to(embedded.dtype))
        return embedded if self.scale == 1 else embedded * self.scale

    def start_magnitudes(self) -> None:
        """While the weight is gathered."""
        if self.lora is not None:
            local(cast(Tensor, self.lora.magnitude)).copy_(self._lengths(self.lora))

    def _lengths(self, lora: Lora) -> Tensor:
        """Of the table's columns, which are its outputs."""
        rows, first = self.local_rows()
        a = local(lora.A)[:, first : first + len(rows)]
        return dora.row_lengths(rows.t(), a, local(lora.B), lora.scale, self.split_over)

    def _local_padding(self) -> int | None:
        rows, first = self.local_rows()
        here = self.padding_idx is not None and first <= self.padding_idx < first + len(rows)
        return cast(int, self.padding_idx) - first if here else None


class OutputHead(VocabularyTable):
    """Log-probabilities of given tokens. The logits of the whole vocabulary never exist."""

    def __init__(
        self, head: Any, trained: TokenRows | None, config: Any, lora: Lora | None = None, dropout: float = 0.0
    ) -> None:
        super().__init__(head.weight, trained, lora)
        self.bias, self.dropout = head.bias, dropout
        scale = (getattr(config, LOGIT_MULTIPLIER, None) or 1.0) / (getattr(config, LOGIT_DIVISOR, None) or 1.0)
        self.rule = LogitRule(scale, getattr(config, LOGIT_CAP, None))

    @property
    def learns(self) -> bool:
        return self.lora is not None or self.weight.requires_grad

    def forward(self, hidden: Tensor, labels: Tensor | None = None) -> Tensor:
        """[n, hidden] and [n] to [n] in float32. Under TP every rank gives and gets all n.

        A model that calls its head itself gives no labels, and gets `hidden` back in the place of its logits.
        """
        if labels is None:
            return hidden
        places, here = self.find(labels)
        # Two numbers a token are all that the ranks need from each other.
        if self.learns:
            shares = others_and_own(*self._operands(hidden), torch.where(here, places, -1), self.rule)
        else:
            shares = self._frozen_others_and_own(hidden, places, here)
        others, own = self.split_over.gather(shares[None]).unbind(1)
        own = own.sum(0)
        if self.trained is not None:
            logits = self._trained_logits(hidden, self.trained)
            is_label = labels[:, None] == self.trained_ids
            own = own + logits.masked_fill(~is_label, 0).sum(1)
            others = torch.cat([others, logits.masked_fill(is_label, -torch.inf).t()])
        # Setting the label against the rest keeps the gradient exact where its probability is near 1.
        return nn.functional.logsigmoid(own - others.logsumexp(0))

    def local_logits(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """For a few tokens: this rank's logits in float32, and the id of each column. Others' columns are -inf."""
        rows, first = self.local_rows()
        dtype, ids = matmul_dtype(rows), torch.arange(first, first + len(rows), device=hidden.device)
        if self.learns:
            return logits_of(*self._operands(hidden), self.rule), ids
        bias = None if self.bias is None else local(self.bias)[: len(rows)].to(dtype)
        logits = self.rule.apply(nn.functional.linear(hidden.to(dtype), rows.to(dtype), bias).float())
        if self.trained is None:
            return logits, ids
        trained = self._trained_logits(hidden, self.trained)
        elsewhere = torch.cat([~self.find(ids)[1], torch.full_like(self.trained_ids, self.split_over.rank).bool()])
        return torch.cat([logits, trained], 1).masked_fill(elsewhere, -torch.inf), torch.cat([ids, self.trained_ids])

    def start_magnitudes(self) -> None:
        """While the weight is gathered."""
        if self.lora is not None:
            rows, first = self.local_rows()
            whole = rows.new_zeros(self.size, dtype=torch.float32)
            whole[first : first + len(rows)] = self._lengths(self.lora)
            local(cast(Tensor, self.lora.magnitude)).copy_(self.split_over.sum(whole))

    def _trained_logits(self, hidden: Tensor, trained: TokenRows) -> Tensor:
        """A token keeps its frozen bias. A new one has the mean, which `resize_token_embeddings` gives it too."""
        logits = hidden.float() @ local(trained.rows).float().t()
        if self.bias is None:
            return self.rule.apply(logits)
        rows, first = self.local_rows()
        bias, places = local(self.bias).float(), self.trained_ids - first
        stored = bias[places.clamp(0, len(bias) - 1)] * ((places >= 0) & (places < len(rows)))
        shares = torch.where(self.trained_ids < self.size, stored, bias[: len(rows)].sum() / self.size)
        return self.rule.apply(logits + self.split_over.sum(shares))

    def _frozen_others_and_own(self, hidden: Tensor, places: Tensor, here: Tensor) -> Tensor:
        rows, first = self.local_rows()
        bias = None if self.bias is None else local(self.bias)
        replaced = [token - first for token in (self.trained.ids if self.trained else ())]
        others = log_sum_exp_of_others(hidden, rows, bias, torch.where(here, places, -1), replaced, self.rule)
        own = _RowProducts.apply(hidden, local(self.weight), places) + (0 if bias is None else bias[places])
        return torch.stack([others, self.rule.apply(own).masked_fill(~here, 0)])

    def _operands(self, hidden: Tensor) -> tuple[Inputs, Columns]:
        rows, first = self.local_rows()
        hidden, bias = hidden.float(), None if self.bias is None else local(self.bias)[: len(rows)]
        if (lora := self.lora) is None:
            return Inputs(hidden), Columns(rows, bias)
        own = slice(first, first + len(rows))
        dropped = nn.functional.dropout(hidden, self.dropout) if self.dropout and self.training else None
        low = lora.scale * (hidden if dropped is None else dropped) @ local(lora.A).float().t()
        growth = None
        if lora.magnitude is not None:
            lengths = self._lengths(lora)
            growth = dora.growth(dora.on_device(lora.magnitude, lengths.device)[own], lengths)
        return Inputs(hidden, dropped, low), Columns(rows, bias, local(lora.B)[own], growth)

    def _lengths(self, lora: Lora) -> Tensor:
        rows, first = self.local_rows()
        return dora.row_lengths(rows, local(lora.A), local(lora.B)[first : first + len(rows)], lora.scale, Group())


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
