"""All-gathering small Python values between ranks, as JSON.

torch's `all_gather_object` sends pickles, so whoever can reach a rank's socket could run code in it.
"""

import json
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def all_gather_values(value: T, group: Any) -> list[T]:
    """Return every rank's `value`, in rank order. `group` is a gloo group.

    A value is None, a bool, a number or a string, or a list, tuple or dict of such values. Anything else raises
    TypeError. A named tuple arrives as a plain one.
    """
    sent = torch.frombuffer(bytearray(json.dumps(_tagged(value)).encode()), dtype=torch.uint8)
    sizes = [torch.zeros(1, dtype=torch.int64, device="cpu") for _ in range(dist.get_world_size(group))]
    dist.all_gather(sizes, torch.tensor([len(sent)], device="cpu"), group=group)
    padded = torch.nn.functional.pad(sent, (0, max(map(int, sizes)) - len(sent)), value=ord(" "))
    received = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(received, padded, group=group)
    return [json.loads(text.numpy().tobytes(), object_hook=_untagged) for text in received]


def _tagged(value: Any) -> Any:
    """Spell out tuples and dicts, since JSON has no tuples and turns every key into a string."""
    if isinstance(value, dict):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_tagged(item) for item in value]}
    return [_tagged(item) for item in value] if isinstance(value, list) else value


def _untagged(tagged: dict[str, list[Any]]) -> Any:
    return dict(tagged["dict"]) if "dict" in tagged else tuple(tagged["tuple"])
