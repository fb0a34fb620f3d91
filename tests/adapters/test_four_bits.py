"""A base in NF4 against the same model with each weight quantised and dequantised by bitsandbytes."""

import functools

import pytest
import torch

from ftkit import build
from ftkit.adapters import nf4
from ftkit.adapters.quantisation import formats, layers, matrix
from ftkit.checkpoint.stored_weights import StoredWeights
from ftkit.config.schema import ModelConfig
from ftkit.models.description import describe_model
from ftkit.runtime.shards import local
from tests.support import dtypes, oracle, variants
from tests.support.building import trainer_for
from tests.support.cases import Result, assert_same, run_ftkit
from tests.support.compiled import run_compiled, train_compiled
from tests.support.resuming import SCHEDULE, assert_identical, auto, died_after
from tests.support.zoo import tiny_model

pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
full = pytest.mark.full

RECIPE, TP = "recipe=qlora_distributed", "parallel.tp=2"
# Rows of 3 and 4 blocks: TP 2 cuts the first kind inside a block, and the second between two.
WIDE = {"hidden_size": 192, "intermediate_size": 256}


@functools.cache
def dequantised(cases, family):
    return variants.write_dequantised(cases.model(family), cases.fresh_path())


@functools.cache
def expected(cases, family):
    return variants.expected(dequantised(cases, family), cases.adapter(family), cases.rows)


@functools.cache
def wide(cases, family):
    tiny_model(family, **WIDE).save_pretrained(folder := cases.fresh_path())
    return folder


def slow(*values):
    return pytest.param(*values, marks=full)


def run_in_small_pieces(overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrix, "_VALUES_AT_A_TIME", 7 * 64)
        patch.setattr(formats, "_MOST_BLOCKS", 20)
        run_ftkit(overrides)


@pytest.mark.parametrize(
    ("family", "size", "overrides"),
    [
        slow("llama_tied", 1, []),
        ("llama_tied", 2, ["train.micro_batch_tokens=40"]),
        slow("llama_tied", 2, [TP]),
        ("llama4", 2, [TP]),
        slow("llama4", 1, ["train.self_check=error"]),
        slow("qwen2", 4, [TP, "train.activation_checkpointing=selective"]),  # its MLP is 45 wide
        slow("phi3", 2, [TP, "parallel.cpu_offload=true"]),
        slow("mixtral", 4, ["parallel.ep=2", "parallel.cp=2", "train.activation_checkpointing=true"]),
        slow("gpt_oss", 4, ["parallel.dp_replicate=2"]),
        slow("granitemoe", 3, []),
        slow("gpt2", 2, ["train.self_check=error"]),
        slow("bloom", 2, []),
        slow("qwen3_5_moe", 2, [TP, "train.self_check=error"]),
        slow("gemma4", 1, []),
        slow("lfm2", 2, [TP]),
        slow("nemotron_h", 2, ["parallel.ep=2"]),
        slow("deepseek_v3", 2, [TP]),
    ],
)
def test_it_follows_the_dequantised_model(cases, family, size, overrides):
    result = Result(cases.fresh_path())
    keys = (RECIPE, f"output_dir={result.folder}", f"dataset.val_path={cases.data}", "eval.every_steps=1", *overrides)
    cases.ranks.run(size, run_in_small_pieces, cases.overrides(family, *keys))
    assert_same(result.outcome, expected(cases, family))
    loaded = oracle.load_adapted(dequantised(cases, family), result.folder / "adapter")
    assert result.column("eval_loss")[-1] == pytest.approx(oracle.mean_loss(loaded, cases.rows), rel=1e-5)


@full
def test_with_dora_and_a_layer_trained_whole_on_rows_of_several_blocks(cases):
    base = variants.write_dequantised(wide(cases, "llama"), cases.fresh_path(), but=["k_proj"])
    adapter = variants.write_adapter(base, cases.fresh_path(), use_dora=True, modules_to_save=["k_proj"])
    keys = (RECIPE, TP, f"model.path={wide(cases, 'llama')}", "optimizer.name=sgd")
    result = cases.train("llama", 4, *keys, f"lora.init_from={adapter}")
    assert_same(result.outcome, variants.expected(base, adapter, cases.rows, optimizer="sgd"))
    new = cases.train("llama", 2, *keys, "lora.init_from=null", "lora.use_dora=true", "lora.modules_to_save=[k_proj]")
    assert new.column("loss")[0] == pytest.approx(oracle.mean_loss(oracle.load_base(base), cases.rows[:5]), rel=1e-5)


@pytest.mark.parametrize("family", ["llama4", slow("gpt2")])
def test_the_round_trip_of_the_named_weights_is_the_dequantised_model(cases, family):
    names = layers.quantised_names(describe_model(ModelConfig(str(cases.model(family)))).candidates)
    stored = oracle.load_base(cases.model(family)).state_dict()
    ours = stored | {name: nf4.round_trip(stored[name]) for name in names}
    torch.testing.assert_close(ours, oracle.load_base(dequantised(cases, family)).state_dict(), rtol=0, atol=0)


def held_and_kept(overrides):
    """Bytes of this rank's quantised shards, and the dequantised matrices that are alive when a forward pass ends."""
    with trainer_for(overrides) as (trainer, examples), pytest.MonkeyPatch.context() as patch:
        storages, values = [], matrix.QuantisedMatrix.values

        def watched(self):
            result = values(self)
            storages.append(torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage()))
            return result

        frozen = [each for name, each in trainer.network.named_parameters() if ".layers." in name]
        held = sum(local(each).nbytes for each in frozen if each.ndim > 1 and not each.requires_grad)
        patch.setattr(matrix.QuantisedMatrix, "values", watched)
        loss = trainer.network(trainer.pack(examples).batches[0], trainer.objective.loss)["loss"]
        alive = sum(not storage.expired() for storage in storages)
        loss.backward()
        return held, len(storages), alive


@pytest.mark.parametrize(("family", "size", "overrides"), [("mixtral", 2, []), slow("llama", 2, [TP])])
def test_the_blocks_take_under_30_percent_and_nothing_unpacked_is_kept(cases, family, size, overrides):
    keys = (RECIPE, f"model.path={wide(cases, family)}", "lora.init_from=null", "model.dtype=bfloat16", *overrides)
    keys += ("parallel.keep_gathered=false",)
    held, dequantised, alive = zip(*cases.ranks.run(size, held_and_kept, cases.overrides(family, *keys)), strict=True)
    whole = oracle.load_base(wide(cases, family), torch.bfloat16).model.layers.parameters()
    assert 0.25 < sum(held) / sum(each.nbytes for each in whole if each.ndim > 1) <= 0.30
    assert dequantised == (8,) * size and alive == (0,) * size


def bytes_allocated_for_the_blocks(overrides):
    """When the first weight is read, and the largest read of one of their matrices."""
    allocated, reads, load, read = [], [], build.load_base_weights, StoredWeights.read

    def loading(model, *rest):
        matrices = (each for name, each in model.named_parameters() if ".layers." in name and each.ndim > 1)
        allocated.append(sum(local(each).nbytes for each in matrices if not each.requires_grad))
        load(model, *rest)

    def reading(self, name, box):
        values = read(self, name, box)
        reads.append(values.numel() * (".layers." in name))
        return values

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "load_base_weights", loading)
        patch.setattr(StoredWeights, "read", reading)
        with trainer_for(overrides):
            return allocated[0], max(reads)


def test_the_blocks_never_exist_in_sixteen_bits(cases):
    keys = (RECIPE, f"model.path={wide(cases, 'mixtral')}", "lora.init_from=null", "model.dtype=bfloat16")
    ((allocated, largest_read),) = cases.ranks.run(1, bytes_allocated_for_the_blocks, cases.overrides("mixtral", *keys))
    blocks = oracle.load_base(wide(cases, "mixtral"), torch.bfloat16).model.layers
    assert allocated <= 0.30 * sum(each.nbytes for each in blocks.parameters() if each.ndim > 1)
    assert largest_read <= blocks[0].mlp.experts.gate_up_proj[0].numel()


def unpacking_calls(overrides):
    """In each compiled graph."""
    counts, check = [], dtypes.make_boxed_func

    def counting(forward):
        counts.append(sum("ftkit.dequantise" in str(node.target) for node in forward.__self__.graph.nodes))
        return check(forward)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dtypes, "make_boxed_func", counting)
        return run_compiled(overrides, inductor=False)[1], counts


@full
def test_a_compiled_block_unpacks_in_both_passes(cases):
    result = Result(cases.fresh_path())
    keys = (RECIPE, "train.compile=true", "train.micro_batch_tokens=40", f"output_dir={result.folder}")
    breaks, counts = cases.ranks.run(1, unpacking_calls, cases.overrides("mixtral", *keys))[0]
    assert_same(result.outcome, expected(cases, "mixtral"))
    assert not breaks and sorted(counts) == [0, 4, 4]  # the head's loss, whose weight is not quantised, and the block


@full
def test_it_compiles_in_bfloat16_with_dora_under_tp(cases):
    keys = (RECIPE, TP, "model.dtype=bfloat16", "lora.init_from=null", "lora.use_dora=true")
    result, breaks = train_compiled(cases, "llama_tied", 2, *keys)
    base = oracle.mean_loss(oracle.load_base(dequantised(cases, "llama_tied")), cases.rows[:5])
    assert not breaks and result.column("loss")[0] == pytest.approx(base, rel=1e-2)


@full
def test_it_resumes_exactly_and_a_run_from_its_adapter_is_quantised_too(cases):
    keys = (RECIPE, *SCHEDULE, "checkpoint.every_steps=2", f"dataset.val_path={cases.data}")
    unbroken = cases.train("mixtral", 2, *keys)
    assert_identical(cases.train("mixtral", 2, *keys, *auto(died_after(cases, unbroken, 2))), unbroken)
    later = cases.train("mixtral", 1, f"lora.init_from={unbroken.folder}", "train.global_batch_size=13")
    assert later.column("loss")[0] == pytest.approx(unbroken.column("eval_loss")[0], rel=1e-5)
