"""Activation offloading: keeping the blocks' inputs in host memory between the forward and the backward pass.

Copies run on a stream of their own. One block's input goes to the host while that block computes, and comes back while
the block after it runs its backward pass. So the device holds at most two of them, and the host never waits.
"""

import weakref
from typing import Any

import torch
from torch import Tensor


class ActivationOffloader:
    """The two hooks for `saved_tensors_hooks`, which move activations to the host and back. All blocks share one."""

    def __init__(self) -> None:
        self._latest: Any = lambda: None  # a weak reference to what was packed last
        self._streams: dict[torch.device, Any] = {}

    def pack(self, tensor: Tensor) -> "_Offloaded | Tensor":
        """Start copying a saved tensor to the host, and free the device's copy of the one before it."""
        if tensor.device.type == "cpu" or not tensor.is_floating_point() or not tensor.numel():
            return tensor.detach()
        if tensor.device not in self._streams:
            self._streams[tensor.device] = torch.get_device_module(tensor.device).Stream(tensor.device)
        if (previous := self._latest()) is not None:
            previous.leave_the_device()
        offloaded = _Offloaded(tensor.detach(), self._streams[tensor.device], self._latest)
        self._latest = weakref.ref(offloaded)
        return offloaded

    def unpack(self, packed: "_Offloaded | Tensor") -> Tensor:
        """Return a saved tensor on the device, and prefetch the one that the backward pass needs next."""
        if isinstance(packed, Tensor):
            return packed
        packed.start_fetching()
        tensor = packed.take()
        if (previous := packed.previous()) is not None:
            previous.start_fetching()
        return tensor


class _Offloaded:
    """One offloaded tensor. The device's copy is freed only once the compute stream has waited for its transfer."""

    def __init__(self, tensor: Tensor, stream: Any, previous: Any) -> None:
        self._device, self._stream, self.previous = tensor.device, stream, previous
        self._backend = torch.get_device_module(tensor.device)
        self._on_device: Tensor | None = tensor
        stream.wait_stream(self._backend.current_stream(self._device))
        with self._backend.stream(stream):
            self._on_host = tensor.to("cpu", non_blocking=True)  # into pinned memory
        self._transferred = stream.record_event()

    def leave_the_device(self) -> None:
        """Free the device's copy, after the transfer that is under way."""
        self._backend.current_stream(self._device).wait_event(self._transferred)
        self._on_device = None

    def start_fetching(self) -> None:
        """Start copying the tensor back to the device, unless it is there."""
        if self._on_device is None:
            self._on_device = torch.empty_like(self._on_host, device=self._device)
            self._stream.wait_stream(self._backend.current_stream(self._device))  # whatever had that memory is done
            with self._backend.stream(self._stream):
                self._on_device.copy_(self._on_host, non_blocking=True)
            self._transferred = self._stream.record_event()

    def take(self) -> Tensor:
        """Return the tensor on the device, and hold it no longer."""
        tensor = self._on_device
        assert tensor is not None
        self.leave_the_device()
        return tensor

    def __del__(self) -> None:
        if self._on_device is not None:  # no backward pass reached it, and a transfer may still be using its memory
            self.leave_the_device()
