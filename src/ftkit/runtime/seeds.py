"""Derived seeds, so that random numbers depend on what they are for, and not on what was drawn before."""

import hashlib

import torch


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return a 63-bit seed from the run's seed and a purpose, such as an adapter's name or an epoch."""
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the host's generator and that of this rank's device.

    `torch.manual_seed` would also queue a call, with a formatted stack, for each kind of device that is not in use.
    """
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed_all(seed)
