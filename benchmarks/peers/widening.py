"""bfloat16 matmuls as hardware does them, summed in float32 and rounded once, for a CPU that has no such instructions.

torch's own fallback there is up to 70 times slower. This serves the loss curve, never a comparison of speed.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class WidenedMatmuls(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, _: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if operator in _MATMULS and args[-1].dtype == torch.bfloat16:
            return operator(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs or {}).bfloat16()
        return operator(*args, **kwargs or {})
