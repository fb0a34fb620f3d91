"""The reward of the GRPO benchmark, which both sides call."""

from typing import Any


def checksum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(sum(ids) % 1000) for ids in completion_ids]
