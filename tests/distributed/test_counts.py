"""Counts that are the same on any device: collectives, bytes, waits, tokens and operations."""

import collections
import random

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from tests.support.building import trainer_for
from tests.support.cases import RESIDENT, SHARDED, make_row, run_ftkit
from tests.support.zoo import tiny_model

LAYERS = 2
_KINDS = {"allgather": "gather", "reducescatter": "scatter", "allreduce": "reduce", "alltoall": "exchange"}


class Collectives(TorchDispatchMode):
    """FSDP's go through c10d, and those inside the layers through its functional form."""

    def __init__(self):
        super().__init__()
        self.calls, self.gathered_bytes = collections.Counter(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        space, _, name = operator._schema.name.partition("::")
        for word, kind in _KINDS.items():
            if "c10d" in space and word in name.replace("_", ""):
                self.calls[kind if "functional" in space else f"outer {kind}"] += 1
                self.gathered_bytes += args[0].nbytes if name == "_allgather_base_" else 0
        return operator(*args, **(kwargs or {}))


def forward_collectives(overrides):
    with trainer_for(overrides) as (trainer, examples), Collectives() as seen:
        trainer.evaluate(list(examples.values()), len(examples))
    del seen.calls["outer gather"]  # the one that brings the loss to the host
    return dict(seen.calls)


def test_lora_adds_no_forward_collective_under_tp(cases):
    def count(*overrides):
        return cases.ranks.run(2, forward_collectives, cases.overrides("llama", "parallel.tp=2", RESIDENT, *overrides))[
            0
        ]

    # Two of each in a layer; the embedding scatters; the head gathers the tokens, and then two numbers for each.
    expected = {"gather": 2 * LAYERS + 2, "scatter": 2 * LAYERS + 1}
    assert count() == count("lora.init_from=null", "lora.target_modules=[model.layers.0.mlp.up_proj]") == expected


def test_an_expert_layer_exchanges_counts_rows_and_results(cases):
    calls = cases.ranks.run(2, forward_collectives, cases.overrides("mixtral", "parallel.ep=2"))[0]
    assert calls["exchange"] == 3 * LAYERS


def step_collectives(overrides):
    """Those of the second step, which is like all later ones."""
    with trainer_for(overrides) as (trainer, examples):
        frozen = {name: each.nbytes for name, each in trainer.network.named_parameters() if not each.requires_grad}
        step = trainer.pack(examples)
        trainer.update(trainer.gradients(step), 0.01)
        with Collectives() as seen:
            trainer.update(trainer.gradients(step), 0.01)
    blocks = sum(size for name, size in frozen.items() if ".layers." in name)
    return dict(seen.calls), seen.gathered_bytes, blocks, len(step.batches)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_with_resident_weights_a_step_has_two_collectives(cases, dtype):
    words = cases.overrides(
        "llama", "train.micro_batch_tokens=40", f"model.dtype={dtype}", "parallel.keep_gathered=auto"
    )
    calls, gathered, _, micro_batches = cases.ranks.run(2, step_collectives, words)[0]
    assert micro_batches > 1
    assert (calls, gathered) == ({"outer reduce": 1, "outer gather": 1}, 0)  # the gradients, and the step's numbers


def test_sharded_weights_are_gathered_once_for_each_pass(cases):
    words = cases.overrides("llama", "train.micro_batch_tokens=40", SHARDED)
    calls, gathered, blocks, micro_batches = cases.ranks.run(2, step_collectives, words)[0]
    # The second all-reduce brings the values that the other rank's part of the optimizer has stepped.
    assert calls == {"outer reduce": 2, "outer gather": 2 * LAYERS * micro_batches + 1}
    assert gathered == 2 * micro_batches * blocks


def test_experts_that_are_spread_over_all_ranks_send_neither_weights_nor_gradients(cases):
    words = cases.overrides("mixtral", "parallel.ep=2", RESIDENT)
    calls, gathered, _, micro_batches = cases.ranks.run(2, step_collectives, words)[0]
    assert (calls, gathered) == ({"outer reduce": 1, "outer gather": 1, "exchange": 5 * LAYERS * micro_batches}, 0)


def order_of_gathers_and_blocks(overrides):
    with trainer_for(overrides) as (trainer, examples), Collectives() as seen, torch.no_grad():
        gathers = []
        for block in trainer.network.model.model.layers:
            block.input_layernorm.register_forward_hook(lambda *_: gathers.append(seen.calls["outer gather"]))
        trainer.network(trainer.pack(examples).batches[0], trainer.objective.loss)
    return gathers


def test_the_next_block_is_on_its_way_before_this_one_computes(cases):
    assert cases.ranks.run(2, order_of_gathers_and_blocks, cases.overrides("llama", SHARDED))[0] == [2, 2]


def test_tp_completes_all_replicated_gradients_in_one_collective(cases):
    words = cases.overrides("llama", "parallel.tp=2", "train.micro_batch_tokens=40", RESIDENT)
    calls = cases.ranks.run(2, step_collectives, words)[0][0]
    assert calls["outer reduce"] == 1 and "reduce" not in calls


def placements_after_three_steps(overrides):
    with trainer_for(overrides) as (trainer, examples):
        for _ in range(3):
            trainer.update(trainer.gradients(trainer.pack(examples)), 0.01)
        trainer.trainable.refresh()
        assert all(isinstance(each, DTensor) for each in trainer.network.parameters())
        found = trainer.trainable.parameters.items()
        return {name: (str(each.placements[-1]), each.to_local().tolist()) for name, each in found}


def test_adapters_follow_the_table_and_replicas_stay_equal(cases):
    words = cases.overrides("llama4", "parallel.tp=2", "parallel.ep=2")
    first, second = cases.ranks.run(2, placements_after_three_steps, words)
    table = {"q_proj": ("R", "S(0)"), "o_proj": ("S(1)", "R"), "experts.down_proj": ("S(0)", "S(0)")}
    for layer, expected in table.items():
        for factor, placement in zip("AB", expected, strict=True):
            assert {first[name][0] for name in first if name.endswith(f".{layer}.{factor}")} == {placement}
    for name, (placement, values) in first.items():
        assert (values == second[name][1]) == (placement == "R"), name


class Waits(TorchFunctionMode):
    """Counts reads of values that would be on an accelerator: whatever comes from a parameter."""

    READS = ("item", "tolist", "numpy", "cpu", "nonzero", "unique", "__bool__", "__float__", "__int__", "__index__")

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if any(
            each.requires_grad or isinstance(each, torch.nn.Parameter) or hasattr(each, "on_device") for each in inputs
        ):
            self.count += getattr(function, "__name__", "") in self.READS
            for each in tree_leaves(result):
                if isinstance(each, torch.Tensor):
                    each.on_device = True
        return result


def count_waits(overrides):
    with Waits() as waits:
        run_ftkit(overrides)
    return waits.count


@pytest.mark.parametrize("layout", ["parallel.dp_shard=2", "parallel.tp=2"])
def test_the_host_waits_for_the_device_once_a_step(cases, layout):
    options = (layout, "train.micro_batch_tokens=24")
    short, long = (
        cases.ranks.run(2, count_waits, cases.overrides("llama", *options, f"train.max_steps={steps}"))
        for steps in (2, 5)
    )
    assert [more - fewer for fewer, more in zip(short, long, strict=True)] == [3, 3]


def prompted_rows(count):
    numbers = random.Random(0)
    system = make_row(60, 0, "system")["input_ids"]
    shots = [system + make_row(40, 0, shot)["input_ids"] for shot in "abcd"]
    return [make_row(numbers.randint(110, 200), 9, seed, numbers.choice(shots)) for seed in range(count)]


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("layout", ["parallel.dp_shard=2", "parallel.tp=2"])
def test_computed_tokens_are_near_the_minimum(cases, layout, share):
    rows = prompted_rows(120)
    options = ("train.global_batch_size=120", "train.max_steps=1", "train.micro_batch_tokens=4096")
    (line,) = cases.train("llama", 2, layout, f"dataset.share_prefixes={share}", *options, rows=rows).lines
    distinct = len({tuple(row["input_ids"][: end + 1]) for row in rows for end in range(len(row["input_ids"]))})
    least = distinct if share else sum(len(row["input_ids"]) for row in rows)
    assert line["tokens"] >= 16_000 and least <= line["computed_tokens"] <= 1.05 * least


def count_flops(overrides):
    with trainer_for(overrides) as (trainer, examples), FlopCounterMode(display=False) as counter:
        reported = trainer.gradients(trainer.pack(examples)).flops
    return counter.get_total_flops(), reported


@pytest.mark.parametrize("family", ["llama", "llama4_interleaved"])
def test_operations_are_near_the_minimum(cases, family):
    hidden, inner, vocabulary, rank = 256, 768, 2000, 8
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary, "head_dim": 64}
    moe = {"interleave_moe_layer_step": 1, "attention_chunk_size": 256} if family != "llama" else {}
    tiny_model(family, **sizes, **moe).save_pretrained(folder := cases.fresh_path())
    rows = [make_row(length, length // 2, length) for length in (90, 150, 220)]
    options = (f"model.path={folder}", "lora.init_from=null", f"lora.rank={rank}", "dataset.share_prefixes=false")
    counted, reported = cases.ranks.run(1, count_flops, cases.overrides("llama", *options, rows=rows))[0]

    mlp = [(hidden, inner)] * 3
    matrices = [(hidden, hidden)] * 2 + [(hidden, hidden // 2)] * 2 + (mlp * 2 if moe else mlp)  # shared and routed
    per_token = LAYERS * sum(4 * a * b + 6 * rank * (a + b) for a, b in matrices)
    lengths = [len(row["input_ids"]) for row in rows]
    least = sum(n * per_token + n // 2 * 4 * hidden * vocabulary + LAYERS * 6 * hidden * n * n for n in lengths)
    assert 0.9 * least <= counted <= 1.15 * least
    assert reported == pytest.approx(least, rel=0.02)


def saved_bytes(overrides):
    with trainer_for(overrides) as (trainer, examples):
        saved = {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes(), tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            trainer.gradients(trainer.pack(examples))
    return sum(size for size, _ in saved.values())


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_what_is_kept_for_the_backward_pass_is_linear_in_the_length(cases, attention):
    tiny_model("qwen2", max_position_embeddings=8192).save_pretrained(folder := cases.fresh_path())
    options = (f"model.path={folder}", f"model.attention={attention}", "dataset.max_seq_len=8192")
    short, long = (
        cases.ranks.run(1, saved_bytes, cases.overrides("qwen2", *options, rows=[make_row(length, length // 2, 0)]))[0]
        for length in (2048, 8192)
    )
    assert 3 * short < long <= 4 * short
