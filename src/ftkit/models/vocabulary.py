"""The two ends of the model: token embeddings and the output head, each rank holding a slice of the vocabulary."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from ftkit.adapters import dora
from ftkit.adapters.lora import Lora, TokenRows
from ftkit.kernels.log_sum_exp import LogitRule, log_sum_exp_of_others
from ftkit.kernels.trained_head import Columns, Inputs, logits_of, others_and_own
from ftkit.models.families import LOGIT_CAP, LOGIT_DIVISOR, LOGIT_MULTIPLIER
from ftkit.runtime.collectives import Group
from ftkit.runtime.device import matmul_dtype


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
        """Return this rank's rows, and the id of the first."""
        rows = self.weight
        first = self.split_over.rank * -(-self.size // self.split_over.size)
        return rows[: max(0, self.size - first)], first

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return each id's place among this rank's rows, and whether it is really there."""
        rows, first = self.local_rows()
        here = (ids >= first) & (ids < first + len(rows))
        if self.trained is not None:
            here &= (ids[..., None] != self.trained_ids).all(-1)
        return torch.where(here, ids - first, 0), here


class TokenEmbedding(VocabularyTable):
    """The token embeddings, with any trained rows and LoRA. Under TP it returns this rank's slice of the tokens."""

    def __init__(self, embedding: Any, trained: TokenRows | None, lora: Lora | None = None) -> None:
        super().__init__(embedding.weight, trained, lora)
        self.scale = float(torch.as_tensor(getattr(embedding, "embed_scale", 1.0)).to(embedding.weight.dtype))
        self.num_embeddings, self.embedding_dim = embedding.weight.shape
        self.padding_idx = getattr(embedding, "padding_idx", None)  # a row that gets no gradient

    def forward(self, input_ids: Tensor) -> Tensor:
        if self.trained is None and self.split_over.size == 1:
            embedded = nn.functional.embedding(input_ids, self.weight, self.padding_idx)
        else:
            places, here = self.find(input_ids)
            embedded = nn.functional.embedding(places, self.weight, self._local_padding())
            embedded = self.split_over.reduce_scatter(embedded.masked_fill(~here[..., None], 0), dim=-2)
        own_ids = input_ids.chunk(self.split_over.size, dim=-1)[self.split_over.rank]
        if self.trained is not None:
            embedded = embedded + (own_ids[..., None] == self.trained_ids).to(embedded.dtype) @ self.trained.rows
        if (lora := self.lora) is not None:
            low = nn.functional.embedding(own_ids, lora.A.t(), self.padding_idx)
            embedded = embedded + lora.scale * low @ lora.B.t()
            if lora.magnitude is not None:
                growth = dora.growth(lora.magnitude, self._lengths(lora))
                embedded = torch.addcmul(embedded, embedded, growth.to(embedded.dtype))
        return embedded if self.scale == 1 else embedded * self.scale

    def starting_magnitudes(self) -> Iterator[tuple[Lora, Tensor]]:
        """Yield the DoRA adapter, if there is one, with the norms of the table's columns."""
        if self.lora is not None:
            yield self.lora, self._lengths(self.lora)

    def _lengths(self, lora: Lora) -> Tensor:
        """Return the norms of the table's columns, which are its outputs."""
        rows, first = self.local_rows()
        a = lora.A[:, first : first + len(rows)]
        return dora.row_lengths(rows.t(), a, lora.B, lora.scale, self.split_over)

    def _local_padding(self) -> int | None:
        rows, first = self.local_rows()
        here = self.padding_idx is not None and first <= self.padding_idx < first + len(rows)
        return cast(int, self.padding_idx) - first if here else None


class OutputHead(VocabularyTable):
    """The output layer, fused with the loss. In training, the logits of the whole vocabulary never exist."""

    def __init__(
        self, head: Any, trained: TokenRows | None, config: Any, lora: Lora | None = None, dropout: float = 0.0
    ) -> None:
        super().__init__(head.weight, trained, lora)
        self.bias, self.dropout = head.bias, dropout
        scale = (getattr(config, LOGIT_MULTIPLIER, None) or 1.0) / (getattr(config, LOGIT_DIVISOR, None) or 1.0)
        self.rule = LogitRule(scale, getattr(config, LOGIT_CAP, None))
        self.compiles = False  # whether the softmax runs as compiled kernels

    @property
    def learns(self) -> bool:
        return self.lora is not None or self.weight.requires_grad

    def forward(self, hidden: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return the log-probabilities [n] of `labels` [n] after `hidden` [n, hidden_size], in float32.

        Under TP every rank gives and gets all n. A model that calls its head itself gives no labels, and gets `hidden`
        back in the place of its logits.
        """
        if labels is None:
            return hidden
        places, here = self.find(labels)
        # Two numbers a token are all that the ranks need from each other.
        if self.learns:
            shares = others_and_own(*self._operands(hidden), torch.where(here, places, -1), self.rule)
        else:
            shares = self._frozen_others_and_own(hidden, places, here)
        others, own = self.split_over.all_gather(shares[None]).unbind(1)
        own = own.sum(0)
        if self.trained is not None:
            logits = self._trained_logits(hidden, self.trained)
            is_label = labels[:, None] == self.trained_ids
            own = own + logits.masked_fill(~is_label, 0).sum(1)
            others = torch.cat([others, logits.masked_fill(is_label, -torch.inf).t()])
        # Setting the label against the rest keeps the gradient exact where its probability is near 1.
        return nn.functional.logsigmoid(own - others.logsumexp(0))

    @contextlib.contextmanager
    def at_temperature(self, temperature: float) -> Iterator[None]:
        """Divide the logits by `temperature` inside the block. It folds into their scale and their cap."""
        rule = self.rule
        self.rule = LogitRule(rule.scale / temperature, None if rule.cap is None else rule.cap / temperature)
        try:
            yield
        finally:
            self.rule = rule

    def local_logits(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return this rank's float32 logits for a few tokens, and each column's id. Other ranks' columns are -inf."""
        rows, first = self.local_rows()
        dtype, ids = matmul_dtype(rows), torch.arange(first, first + len(rows), device=hidden.device)
        if self.learns:
            return logits_of(*self._operands(hidden), self.rule), ids
        bias = None if self.bias is None else self.bias[: len(rows)].to(dtype)
        logits = self.rule.apply(nn.functional.linear(hidden.to(dtype), rows.to(dtype), bias).float())
        if self.trained is None:
            return logits, ids
        trained = self._trained_logits(hidden, self.trained)
        elsewhere = torch.cat([~self.find(ids)[1], torch.full_like(self.trained_ids, self.split_over.rank).bool()])
        return torch.cat([logits, trained], 1).masked_fill(elsewhere, -torch.inf), torch.cat([ids, self.trained_ids])

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the float32 logits of the whole vocabulary for a few tokens, by token id, on every TP rank."""
        logits, ids = self.local_logits(hidden)
        own = logits[:, : len(ids) - len(self.trained_ids)]
        if self.split_over.size > 1:
            width = -(-self.size // self.split_over.size)
            own = self.split_over.all_gather(nn.functional.pad(own, (0, width - own.shape[1])), 1)[:, : self.size]
        if self.trained is None:
            return own
        whole = nn.functional.pad(own, (0, max(0, max(self.trained.ids) + 1 - self.size)), value=-torch.inf)
        return whole.index_copy(1, self.trained_ids, self._trained_logits(hidden, self.trained))

    def starting_magnitudes(self) -> Iterator[tuple[Lora, Tensor]]:
        """Yield the DoRA adapter, if there is one, with the norms of the whole head's rows."""
        if self.lora is not None:
            rows, first = self.local_rows()
            whole = rows.new_zeros(self.size, dtype=torch.float32)
            whole[first : first + len(rows)] = self._lengths(self.lora)
            yield self.lora, self.split_over.all_reduce(whole)

    def _trained_logits(self, hidden: Tensor, trained: TokenRows) -> Tensor:
        """Return the logits of the tokens whose rows are trained.

        A token keeps its frozen bias. A new one has the mean, which `resize_token_embeddings` gives it too.
        """
        logits = hidden.float() @ trained.rows.float().t()
        if self.bias is None:
            return self.rule.apply(logits)
        rows, first = self.local_rows()
        bias, places = self.bias.float(), self.trained_ids - first
        stored = bias[places.clamp(0, len(bias) - 1)] * ((places >= 0) & (places < len(rows)))
        shares = torch.where(self.trained_ids < self.size, stored, bias[: len(rows)].sum() / self.size)
        return self.rule.apply(logits + self.split_over.all_reduce(shares))

    def _frozen_others_and_own(self, hidden: Tensor, places: Tensor, here: Tensor) -> Tensor:
        """Return [2, n] for this rank's rows: the log-sum-exp of all logits but the label's, and the label's logit."""
        rows, first = self.local_rows()
        bias = None if self.bias is None else self.bias
        replaced = None
        if self.trained is not None:
            everywhere = here.new_zeros(max(self.size, max(self.trained.ids) + 1))
            replaced = everywhere.index_fill_(0, self.trained_ids, True)[first : first + len(rows)]
        label_rows = torch.where(here, places, -1)
        others = log_sum_exp_of_others(hidden, rows, bias, label_rows, replaced, self.rule, self.compiles)
        own = _RowProducts.apply(hidden, self.weight, places) + (0 if bias is None else bias[places])
        return torch.stack([others, self.rule.apply(own).masked_fill(~here, 0)])

    def _operands(self, hidden: Tensor) -> tuple[Inputs, Columns]:
        """Return the inputs and the weights of a head that learns, as its kernel takes them."""
        rows, first = self.local_rows()
        hidden, bias = hidden.float(), None if self.bias is None else self.bias[: len(rows)]
        if (lora := self.lora) is None:
            return Inputs(hidden), Columns(rows, bias)
        own = slice(first, first + len(rows))
        dropped = nn.functional.dropout(hidden, self.dropout) if self.dropout and self.training else None
        low = lora.scale * (hidden if dropped is None else dropped) @ lora.A.float().t()
        growth = None if lora.magnitude is None else dora.growth(lora.magnitude[own], self._lengths(lora))
        return Inputs(hidden, dropped, low), Columns(rows, bias, lora.B[own], growth)

    def _lengths(self, lora: Lora) -> Tensor:
        rows, first = self.local_rows()
        return dora.row_lengths(rows, lora.A, lora.B[first : first + len(rows)], lora.scale, Group())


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
