"""Every backend against attention computed example by example."""

import contextlib
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

from ftkit.batch import TokenShare
from ftkit.data.batching.packing import Packing, pack
from ftkit.data.example import Example
from ftkit.kernels.attention import flash, flex, sdpa
from ftkit.kernels.attention.backends import BACKENDS
from ftkit.kernels.attention.blocks import blocks
from ftkit.kernels.attention.inputs import AttentionInputs, MaskPattern, ScoreOptions
from ftkit.train.selfcheck.attention import dense_attention, kernel_mismatch, visibility

CPU = torch.device("cpu")
PATTERNS = [MaskPattern(), MaskPattern(window=5), MaskPattern(window=110), MaskPattern(chunk=48)]
HALVES = [(0, 1), (0, 2), (1, 2)]  # this rank of that many under CP


def make_batch(share):
    stem = list(range(1, 271))
    rows = [stem + [300] * 30, stem[:140] + [301] * 150, [*stem[:140], 301, 302], [303] * 7, stem[:3]]
    examples = {index: Example(np.array(row), np.array(row)) for index, row in enumerate(rows)}
    return pack(examples, Packing(9999, share_prefixes=share, multiple=8, longest=300))


def batch_inputs(batch, half, device=CPU, dtype=torch.float32, **options):
    queries = TokenShare.of(len(batch.input_ids), *half, zigzag=half[1] > 1)
    return AttentionInputs(batch.forest, batch.position_ids, queries, device, dtype, 300, images=IMAGES, **options)


def emulated_varlen(
    query, key, value, cu_seqlens_q, cu_seqlens_k, most_queries, most_keys, *, scale, window_size, **options
):
    """What flash attention documents: ranges of keys, a mask aligned at the bottom right, an inclusive window."""
    assert query.dtype == key.dtype == value.dtype and cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert options.get("enable_gqa", False) == (query.shape[1] != key.shape[1])
    outputs = []
    for (a, b), (c, d) in zip(
        *(itertools.pairwise(ends.tolist()) for ends in (cu_seqlens_q, cu_seqlens_k)), strict=True
    ):
        assert b - a <= most_queries and d - c <= most_keys
        age = torch.arange(d - (b - a), d)[:, None] - torch.arange(c, d)
        visible = ((-age <= window_size[1]) | (window_size[1] < 0)) & ((age <= window_size[0]) | (window_size[0] < 0))
        outputs.append(dense_attention(query[a:b], key[c:d], value[c:d], visible, ScoreOptions(scale)))
    return torch.cat(outputs)


def attend(kernel, query, key, value, view, scores):
    """On tensors of [tokens, heads, size]."""
    return kernel.attend(*(each.transpose(0, 1)[None] for each in (query, key, value)), view, scores)[0]


def compare(name, share, pattern, half, extras=False, gradients=True, **options):
    batch = make_batch(share)
    where, kernel = batch_inputs(batch, half, **options), BACKENDS[name].kernel
    torch.manual_seed(0)
    tokens, own = len(batch.input_ids), where.queries.indices()
    inputs = [
        torch.randn(count, heads, 16, requires_grad=gradients)
        for count, heads in ((len(own), 4), (tokens, 2), (tokens, 2))
    ]
    scores = ScoreOptions(
        0.3, pattern.window, *((2.0, torch.randn(4) + 2) if extras else ()), bidirectional=pattern.bidirectional
    )
    ours = attend(kernel, *inputs, kernel.prepare(where, pattern), scores)
    expected = dense_attention(*inputs, visibility(batch.forest, batch.position_ids, pattern, IMAGES)[own], scores)
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=1e-4)
    if gradients:
        grad = torch.randn_like(expected)
        both = (torch.autograd.grad(each, inputs, grad) for each in (ours, expected))
        torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)


# Images after a branch, across the CP ranks' runs, next to each other, and at the end of a segment.
IMAGES = [range(3, 9), range(20, 130), range(130, 135), range(145, 270)]
WITH_IMAGES = [(True, MaskPattern(window, bidirectional_images=True), half) for window in (None, 40) for half in HALVES]
BIDIRECTIONAL = [(False, MaskPattern(window, bidirectional=True), (0, 1)) for window in (None, 1, 5, 65, 110, 400)]


@pytest.mark.parametrize(
    ("share", "pattern", "half"), [*itertools.product([False, True], PATTERNS, HALVES), *BIDIRECTIONAL, *WITH_IMAGES]
)
class TestEachBackend:
    @pytest.mark.parametrize("extras", [False, True], ids=["plain", "cap and sinks"])
    def test_eager(self, share, pattern, half, extras):
        compare("eager", share, pattern, half, extras)

    def test_sdpa(self, share, pattern, half):
        compare("sdpa", share, pattern, half)

    def test_flash_against_an_emulated_kernel(self, share, pattern, half, monkeypatch):
        monkeypatch.setattr(flash, "HAS_FLASH_ATTN", False)
        monkeypatch.setattr(flash, "varlen_attn", emulated_varlen)
        with pytest.raises(NotImplementedError) if pattern.bidirectional_images else contextlib.nullcontext():
            compare("flash", share, pattern, half, most_spans=40)

    def test_flex_blocks_cover_the_mask(self, share, pattern, half):
        """Only the GPU's kernel reads the block lists, so they are compared with the mask here."""
        batch = make_batch(share)
        where = batch_inputs(batch, half)
        mask = flex.prepare(where, pattern).mask
        expected = visibility(batch.forest, batch.position_ids, pattern, IMAGES)[where.queries.indices()]
        fine = create_mask(mask.mask_mod, 1, 1, *expected.shape, device="cpu")[0, 0]
        seen = torch.zeros_like(expected)
        for counts, indices, whole in (
            (mask.kv_num_blocks, mask.kv_indices, False),
            (mask.full_kv_num_blocks, mask.full_kv_indices, True),
        ):
            for row, count in enumerate(counts[0, 0].tolist()):
                for column in indices[0, 0, row, :count].tolist():
                    block = tuple(slice(flex.BLOCK * index, flex.BLOCK * (index + 1)) for index in (row, column))
                    assert not seen[block].any()
                    seen[block] = True if whole else fine[block]
        assert seen.equal(expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("share", "pattern", "extras"), [(True, MaskPattern(window=110), True), (False, MaskPattern(chunk=48), False)]
)
def test_flex_forward(share, pattern, extras):
    compare("flex", share, pattern, (1, 2), extras, gradients=False)


def test_eager_dropout_has_its_rate_and_the_gradient_of_its_own_masks():
    ids = np.arange(70)
    batch, eager = pack({0: Example(ids, ids)}, Packing(999)), BACKENDS["eager"].kernel
    view = eager.prepare(batch_inputs(batch, (0, 1)), MaskPattern())
    torch.manual_seed(0)
    query, key = (torch.randn(70, 1, 70, requires_grad=True) for _ in range(2))
    value = torch.eye(70)[:, None].requires_grad_()  # the output is then the weights themselves
    ours = attend(eager, query, key, value, view, ScoreOptions(0.1, dropout=0.25))
    weights = dense_attention(query, key, value.detach(), torch.ones(70, 70).tril().bool(), ScoreOptions(0.1))
    assert 1 - (ours > 0).sum() / (weights > 0).sum() == pytest.approx(0.25, abs=0.03)
    expected = ((weights * (ours > 0) / 0.75)[:, 0] @ value[:, 0])[:, None]
    grad = torch.randn_like(ours)
    both = ([each, *torch.autograd.grad(each, (query, key, value), grad)] for each in (ours, expected))
    torch.testing.assert_close(*both, atol=1e-5, rtol=1e-4)


def test_flex_skips_the_blocks_of_other_examples():
    ids = np.ones(256, np.int64)
    batch = pack(dict.fromkeys(range(16), Example(ids, ids)), Packing(9999))
    mask = flex.prepare(batch_inputs(batch, (0, 1)), MaskPattern()).mask
    assert (int(mask.kv_num_blocks.sum()), int(mask.full_kv_num_blocks.sum())) == (32, 16)


@pytest.mark.parametrize(
    "pattern",
    [MaskPattern(), MaskPattern(window=5), MaskPattern(bidirectional=True), MaskPattern(window=5, bidirectional=True)],
)
def test_torchs_flash_kernel_accepts_the_call(pattern, monkeypatch):
    monkeypatch.setattr(flash, "HAS_FLASH_ATTN", False)
    batch, meta = make_batch(share=True), torch.device("meta")
    shapes = [(len(batch.input_ids), heads, 64) for heads in (4, 2, 2)]
    inputs = [torch.empty(shape, device=meta, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    scores = ScoreOptions(0.1, pattern.window, bidirectional=pattern.bidirectional)
    output = attend(flash, *inputs, flash.prepare(batch_inputs(batch, (0, 1), meta), pattern), scores)
    assert [tuple(each.shape) for each in torch.autograd.grad(output.sum(), inputs)] == shapes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_check_catches_a_mask_aligned_at_the_top_left(dtype, monkeypatch):
    assert kernel_mismatch("sdpa", CPU, dtype, 64, frozenset()) is None
    monkeypatch.setattr(sdpa, "hidden_keys", lambda queries, keys, *_: torch.ones(queries, keys).triu(1).bool())
    assert "is off by" in kernel_mismatch("sdpa", CPU, dtype, 64, frozenset())


@pytest.mark.parametrize("group", [1, 5])
def test_flash_groups_heads_only_where_they_differ(group, monkeypatch):
    monkeypatch.setattr(flash, "HAS_FLASH_ATTN", False)
    monkeypatch.setattr(flash, "varlen_attn", emulated_varlen)
    assert kernel_mismatch("flash", CPU, torch.float32, 16, frozenset(), group=group) is None


def test_the_manual_shows_the_table_of_backends():
    def row(name, backend):
        abilities = [backend.float32, *(each in backend.features for each in ("softcap", "sinks", "dropout"))]
        abilities += [backend.compiles, backend.cuda_graphs, backend.needs_fixed_sizes]
        cells = ["yes" if able else "no" for able in abilities]
        if name == "flash":  # these two depend on what is installed
            assert backend.features == ({"softcap", "dropout"} if flash.HAS_FLASH_ATTN else set())
            cells[1] = cells[3] = "with flash-attn"
        heads = f"16 to {backend.largest_head}" if backend.largest_head else "any"
        return f"| `{name}` | {', '.join(backend.devices or ['any'])} | {heads} | {' | '.join(cells)} |"

    manual = (Path(__file__).parents[2] / "docs" / "attention-and-compile.md").read_text()
    assert "|\n" + "\n".join(itertools.starmap(row, BACKENDS.items())) + "\n\n" in manual


@pytest.mark.gpu
@pytest.mark.parametrize("name", BACKENDS)
def test_kernels_on_a_gpu(name):
    assert (
        kernel_mismatch(name, torch.device("cuda"), torch.bfloat16, 64, BACKENDS[name].features - {"dropout"}) is None
    )


def test_empty_spans_after_a_long_one_make_no_block():
    ends = torch.tensor([0, 70, 70, 70])
    assert [(each.queries, each.keys) for each in blocks(ends, ends, None, False, True)] == [(64, 64), (6, 70)]


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_context_parallel_ranks_attend_to_equally_many_keys(ranks):
    shares = [TokenShare.of(48 * ranks, rank, ranks, zigzag=True).indices() for rank in range(ranks)]
    assert sorted(np.concatenate(shares)) == list(range(48 * ranks))
    assert len({int((share + 1).sum()) for share in shares}) == 1
