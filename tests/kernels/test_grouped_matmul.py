"""The grouped matmul on padded groups, which is what an A100 runs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ftkit.kernels.grouped_matmul import group_ends, grouped_matmul
from ftkit.models import experts
from tests.support.cases import Result, assert_same, run_ftkit


def product_and_gradients(function, counts):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((sum(counts), 5), (len(counts), 5, 3))]
    output = function(*inputs, torch.tensor(counts))
    return output, *torch.autograd.grad(output, inputs, torch.randn_like(output))


def padded(rows, matrices, counts):
    return grouped_matmul(rows, matrices, group_ends(counts, for_kernel=False))


def row_by_row(rows, matrices, counts):
    return torch.einsum("ni,nio->no", rows, matrices.repeat_interleave(counts, 0))


@given(st.lists(st.sampled_from([0, 0, 1, 2, 7, 40]), min_size=1, max_size=12))
def test_any_routing_gives_each_rows_own_product(counts):
    torch.testing.assert_close(*(product_and_gradients(each, counts) for each in (padded, row_by_row)))


def test_the_number_of_operations_does_not_grow_with_the_experts():
    def operations(count):
        with torch.profiler.profile() as profile:
            product_and_gradients(padded, list(range(1, count + 1)))
        inner = {child for each in profile.events() if each.name.startswith("aten::") for child in each.cpu_children}
        return sum(each.name.startswith("aten::") and each not in inner for each in profile.events())

    assert operations(8) == operations(128)


def train_without_the_kernel(words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(experts, "has_kernel", lambda *_: False)
        patch.delattr(torch.nn.functional, "grouped_mm")
        run_ftkit(words)


@pytest.mark.parametrize(("family", "size", "layout"), [("qwen3_moe", 1, []), ("llama4", 2, ["parallel.ep=2"])])
def test_training_equals_the_oracle(cases, family, size, layout):
    folder = cases.fresh_path()
    cases.ranks.run(size, train_without_the_kernel, cases.overrides(family, *layout, f"output_dir={folder}"))
    assert_same(Result(folder).outcome, cases.expected(family))
