"""Checking the experts' grouped kernel against float32 matmuls on the same inputs."""

import torch

from ftkit.kernels.grouped_matmul import ALIGNMENT, group_ends, grouped_matmul
from ftkit.train.selfcheck.attention import first_difference

_COUNTS = (0, 5, 131, 0, 1, 18, 0)  # idle experts, and groups that no tile divides


def grouped_mismatch(device: torch.device, dtype: torch.dtype) -> str | None:
    """Describe how the kernel's output or gradients are wrong, or return None."""
    generator, counts = torch.Generator().manual_seed(0), torch.tensor(_COUNTS)
    ends = group_ends(counts.to(device), for_kernel=True)
    # A base weight is stored either way round, and an adapter's factors are as narrow as the kernel allows.
    for inputs, outputs, transposed in ((64, 96, False), (64, ALIGNMENT, True), (ALIGNMENT, 96, True)):
        shapes = ((sum(_COUNTS), inputs), (len(_COUNTS), inputs, outputs), (sum(_COUNTS), outputs))
        rows, matrices, grad = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
        matrices = matrices.mT.contiguous().mT if transposed else matrices
        exact = [each.float().clone().requires_grad_() for each in (rows, matrices)]
        expected = torch.einsum("ni,nio->no", exact[0], exact[1].repeat_interleave(counts, 0))
        given = [each.to(device, copy=True).requires_grad_() for each in (rows, matrices)]
        output = grouped_matmul(given[0], given[1], ends)
        ours = [output, *torch.autograd.grad(output, given, grad.to(device))]
        theirs = [expected, *torch.autograd.grad(expected, exact, grad.float())]
        if fault := first_difference(("output", "gradient of the rows", "gradient of the matrices"), ours, theirs):
            return fault
    return None
