"""The recurrence and the short convolution on random forests, against their definitions."""

import itertools
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ftkit.batch import Segment
from ftkit.kernels import fla, linear_attention, short_convolution
from ftkit.train.selfcheck.recurrence import scan_mismatch, token_by_token

CPU = torch.device("cpu")


@st.composite
def forests(draw):
    segments = []
    for index, length in enumerate(draw(st.lists(st.sampled_from([1, 1, 2, 9, 33, 70]), min_size=1, max_size=6))):
        start = segments[-1].stop if segments else 0
        segments.append(Segment(start, start + length, draw(st.sampled_from([None, *range(index)]))))
    return tuple(segments)


def emulated(q, k, v, g, beta=None, *, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu):
    """What flash-linear-attention documents: one flat batch, and a first and a last state for each sequence."""
    assert q.shape[0] == 1 and scale == 1 and cu_seqlens.equal(cu_seqlens_cpu)
    assert beta is not None or q.shape[2] == v.shape[2]
    q, k = (each.repeat_interleave(v.shape[2] // q.shape[2], 2) for each in (q, k))
    outputs, finals = [], []
    for sequence, bounds in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        state = torch.zeros(*k.shape[2:], v.shape[3]) if initial_state is None else initial_state[sequence]
        for t in range(*bounds):
            state = state * g[0, t].exp()[:, None, None]
            update = v[0, t] if beta is None else beta[0, t, :, None] * (v[0, t] - (k[0, t, :, :, None] * state).sum(1))
            state = state + k[0, t, :, :, None] * update[:, None]
            outputs.append((q[0, t, :, :, None] * state).sum(1))
        finals.append(state)
    return torch.stack(outputs)[None], torch.stack(finals) if output_final_state else None


@pytest.fixture(scope="module", autouse=True)
def _emulated_fla():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("gated_delta_rule", "simple_gla") if not torch.cuda.is_available() else ():
            patch.setitem(sys.modules, f"fla.ops.{name}", SimpleNamespace(**{f"chunk_{name}": emulated}))
        yield


@pytest.mark.skipif(torch.cuda.is_available(), reason="it emulates the GPU's kernels")
@pytest.mark.parametrize("kernel", [linear_attention, fla], ids=["torch", "fla"])
@settings(max_examples=25)
@given(segments=forests(), delta_rule=st.booleans(), keeps_states=st.booleans())
def test_each_branch_goes_on_from_its_parents_state(kernel, segments, delta_rule, keeps_states):
    torch.manual_seed(0)
    tokens = segments[-1].stop
    query, key = (torch.nn.functional.normalize(torch.randn(tokens, 2, 5), dim=-1) for _ in range(2))
    inputs = [query, key, torch.randn(tokens, 4, 3), -torch.rand(tokens, 4), torch.rand(tokens, 4)][: 4 + delta_rule]
    inputs = [each.requires_grad_() for each in inputs]
    layout = kernel.prepare(segments, CPU, keeps_states)
    ours, finals = kernel.scan(*inputs[:4], inputs[4] if delta_rule else None, layout)
    expected, states = token_by_token(segments, *inputs)
    grad = torch.randn_like(ours)
    both = ([each, *torch.autograd.grad(each, inputs, grad, materialize_grads=True)] for each in (ours, expected))
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)
    if keeps_states:
        torch.testing.assert_close(finals, states, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("delta_rule", [False, True])
def test_the_start_up_check_finds_a_kernel_that_forgets_the_prefix(delta_rule):
    def prepare(segments, device):
        return linear_attention.prepare([each._replace(parent=None) for each in segments], device)

    job = (CPU, torch.bfloat16, 16, 8, delta_rule)
    assert scan_mismatch(linear_attention, *job) is None
    assert "output is off by" in scan_mismatch(SimpleNamespace(prepare=prepare, scan=linear_attention.scan), *job)


@pytest.mark.gpu
@pytest.mark.parametrize("delta_rule", [False, True])
@pytest.mark.parametrize("name", ["torch", "fla"])
def test_the_kernels_on_a_gpu(name, delta_rule):
    kernel = linear_attention if name == "torch" else pytest.importorskip("fla") and fla
    assert scan_mismatch(kernel, torch.device("cuda"), torch.bfloat16, 128, 64, delta_rule) is None


@settings(max_examples=25)
@given(segments=forests(), width=st.integers(2, 4))
def test_a_convolution_sees_only_its_own_sequence(segments, width):
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(segments[-1].stop, 3), torch.randn(3, width), torch.randn(3)
    ours, _ = short_convolution.convolve(inputs, weight, bias, short_convolution.prepare(segments, width, CPU))
    paths = []
    for start, stop, parent in segments:
        paths.append([*([] if parent is None else paths[parent]), *range(start, stop)])
        padded = torch.nn.functional.pad(inputs[paths[-1]].t(), (width - 1, 0))
        expected = torch.nn.functional.conv1d(padded, weight[:, None], bias, groups=3).t()
        torch.testing.assert_close(ours[start:stop], expected[start - stop :])
