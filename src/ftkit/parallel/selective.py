"""Selective checkpointing: keep the results of matmuls, and recompute the cheap work between them.

torch's own version wants every operator to repeat in the same order, which an FSDP unit inside the block, such as the
experts, does not do. This one follows the kept operators only.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_KEPT = frozenset({"ftkit::project", "ftkit::multiply_groups", "aten::mm", "aten::addmm"})


def selective_contexts() -> tuple[TorchDispatchMode, TorchDispatchMode]:
    """Return the contexts for the forward pass and for its recomputation, as `checkpoint`'s `context_fn` does."""
    results: deque[Any] = deque()
    return _Keep(results), _Replay(results)


def _storages(value: Any) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in tree_leaves(value) if type(each) is Tensor}


class _Keep(TorchDispatchMode):
    """In the forward pass, appends the result of each matmul to `results`."""

    def __init__(self, results: deque[Any]) -> None:
        super().__init__()
        self.results = results

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if operator._schema.name in _KEPT:
            self.results.append(tree_map_only(Tensor, torch.detach, result))
        elif operator._schema.is_mutable:  # a result that is changed in place has to be computed again
            changed = _storages(result)
            for index in [index for index, kept in enumerate(self.results) if _storages(kept) & changed]:
                self.results[index] = None
        return result


class _Replay(TorchDispatchMode):
    """In the recomputation, returns the kept results in place of running the matmuls."""

    def __init__(self, results: deque[Any]) -> None:
        super().__init__()
        self.results = results

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kept = self.results.popleft() if self.results and operator._schema.name in _KEPT else None
        return operator(*args, **(kwargs or {})) if kept is None else kept

    def __exit__(self, *error: Any) -> None:
        self.results.clear()  # the repetition may stop early
        super().__exit__(*error)
