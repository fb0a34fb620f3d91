"""A run resumes although the adapter that it began from is gone: its newest checkpoint stands in for that adapter."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftkit.config.adapter_defaults import adapter_defaults, find_adapter
from ftkit.config.manifest import read_manifest
from ftkit.errors import UserError


@dataclass(frozen=True)
class StandIn:
    folder: Path  # it has a copy of the tokenizer
    keys: dict[str, Any]  # those that an adapter supplies, as the run had them


def stand_in_for(adapter: str | None, checkpoints: list[Path]) -> StandIn | None:
    """None while the adapter is there, and for a run that began from none."""
    if not adapter:
        return None
    with contextlib.suppress(UserError):
        find_adapter(adapter)
        return None
    for folder in checkpoints:
        with contextlib.suppress(UserError):  # the start of the run reports a damaged one
            saved = read_manifest(folder).config
            if saved.get("lora.init_from"):
                supplied = adapter_defaults(str(folder))
                return StandIn(folder, {name: saved.get(name, value) for name, value in supplied.items()})
    return None
