"""A wide layer, which a CPU takes in slices."""

import pytest
import torch

from ftkit.runtime.matmul import linear


@pytest.mark.parametrize("tokens", [0, 1, 9])
@pytest.mark.parametrize(("dtype", "biased"), [(torch.float32, True), (torch.bfloat16, True), (torch.float32, False)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_wide_product_equals_torchs(tokens, dtype, biased, transposed):
    torch.manual_seed(0)
    outputs = 1000 * torch.get_num_threads() + 1
    x, bias = torch.randn(tokens, 8), torch.randn(outputs).to(dtype) if biased else None
    weight = (torch.randn(8, outputs).t() if transposed else torch.randn(outputs, 8)).to(dtype)
    expected = torch.nn.functional.linear(x, weight.float(), bias.float() if biased else None)
    torch.testing.assert_close(linear(x, weight, bias), expected)
