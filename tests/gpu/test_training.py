"""Training on a GPU against the oracle."""

import pytest

from tests.gpu.runs import LAYERS, DeviceCases

gpu = pytest.mark.gpu
REROUTED = 0.25  # bfloat16 sends some tokens to other experts than float32 does


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    return DeviceCases(tmp_path_factory.mktemp("cuda"), "cuda")


def assert_waits(result, most):
    for waits in result.each_step("waits")[1:]:
        assert 1 <= len(waits) <= most, waits


@pytest.mark.full
def test_the_comparison_itself_on_a_cpu(tmp_path):
    cpu = DeviceCases(tmp_path, "cpu")
    cpu.check("gemma3", 1, "bfloat16")
    with pytest.raises(AssertionError):
        cpu.check("gemma3", 1, "bfloat16", "optimizer.lr=0.022")


@gpu
@pytest.mark.parametrize("share", ["false", "true"])
@pytest.mark.parametrize(
    ("backend", "family", "dtype"),
    [
        ("flash", "gemma3", "bfloat16"),
        ("flex", "gemma2", "bfloat16"),
        ("flex", "gpt_oss", "float32"),
        ("sdpa", "gemma3", "bfloat16"),
        ("eager", "gemma2", "float32"),
    ],
)
def test_each_backend(cuda, backend, family, dtype, share):
    result = cuda.check(family, 1, dtype, f"model.attention={backend}", f"dataset.share_prefixes={share}")
    assert (sum(result.column("computed_tokens")) < sum(result.column("tokens"))) == (
        share == "true"
    ) or backend == "flex"
    if family != "gpt_oss":
        assert_waits(result, 1)


@gpu
@pytest.mark.parametrize(
    ("mode", "backend", "checkpointing"),
    [
        ("true", "flash", "false"),
        ("true", "flash", "true"),
        ("true", "flash", "selective"),
        ("true", "flex", "true"),
        ("true", "eager", "false"),
        ("max-autotune", "flash", "false"),
        ("false", "flash", "selective"),
        ("false", "flash", "offload"),
        ("false", "flex", "true"),
        ("auto", "flex", "selective"),
    ],
)
def test_compile_modes_and_checkpointing(cuda, mode, backend, checkpointing):
    options = (f"train.compile={mode}", f"model.attention={backend}", f"train.activation_checkpointing={checkpointing}")
    assert_waits(cuda.check("llama", 1, "bfloat16", *options), 1)


@gpu
@pytest.mark.parametrize("compiled", ["false", "true"])
def test_tiles_with_offloaded_activations(cuda, compiled):
    options = (f"train.compile={compiled}", "train.activation_checkpointing=offload", "train.tile_tokens=16")
    assert_waits(cuda.check("llama", 1, "bfloat16", *options), 1)


@gpu
@pytest.mark.parametrize(
    ("family", "size", "dtype", "overrides"),
    [
        ("llama", 1, "bfloat16", []),
        ("llama", 1, "bfloat16", ["train.activation_checkpointing=selective"]),
        ("llama", 1, "float32", []),
        ("llama", 2, "bfloat16", []),
        ("llama", 2, "bfloat16", ["parallel.tp=2"]),
    ],
)
def test_cuda_graphs_are_recorded_in_the_warm_up_only(cuda, family, size, dtype, overrides):
    result = cuda.check(family, size, dtype, "train.compile=reduce-overhead", *overrides)
    recorded = result.each_step("recorded_graphs")
    assert 0 < recorded[0] == recorded[-1] and not result.observed["skipped"], recorded


@gpu
@pytest.mark.parametrize(
    ("family", "dtype", "compiled"),
    [
        ("mixtral", "float32", "false"),
        ("mixtral", "bfloat16", "false"),
        ("llama4_interleaved", "bfloat16", "true"),
        ("gpt_oss", "bfloat16", "false"),
    ],
)
def test_experts(cuda, family, dtype, compiled):
    options = (f"train.compile={compiled}", "train.micro_batch_tokens=2000")  # a step is one micro-batch
    result = cuda.check(family, 1, dtype, *options, tolerance=REROUTED if dtype == "bfloat16" else None)
    assert_waits(result, 1 + LAYERS)


@gpu
@pytest.mark.parametrize("size", [1, 2])
def test_cpu_offload(cuda, size):
    cuda.check("llama", size, "bfloat16", "parallel.cpu_offload=true")


@gpu
@pytest.mark.parametrize("offload", ["false", "true"])
def test_fused_adamw_lowers_the_loss(cuda, offload):
    options = ("optimizer.name=adamw", "optimizer.lr=1e-2", "model.dtype=bfloat16", f"parallel.cpu_offload={offload}")
    result = cuda.start("llama", 1, *options)
    assert result.column("eval_loss")[-1] < result.column("eval_loss")[0]
    if offload == "false":
        assert_waits(result, 1)


@gpu
def test_the_plain_path(cuda):
    cuda.check("gpt2", 1, "float32")


@gpu
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", []),
        ("llama", ["parallel.keep_gathered=false"]),
        ("llama", ["parallel.keep_gathered=false", "train.compile=true"]),
        ("mixtral", ["parallel.keep_gathered=false", "parallel.ep=1"]),
        ("llama", ["parallel.dp_replicate=2"]),
        ("llama", ["parallel.tp=2", "train.compile=true"]),
        ("llama", ["parallel.tp=2", "parallel.cpu_offload=true"]),
        ("gemma3", ["parallel.cp=2"]),
        ("gemma2", ["parallel.cp=2", "model.attention=flex"]),
        ("mixtral", ["parallel.ep=2"]),
        ("llama4_interleaved", ["parallel.tp=2", "parallel.ep=2"]),
    ],
)
def test_layouts_on_two_gpus(cuda, family, overrides):
    routed = family in ("mixtral", "llama4_interleaved")
    cuda.check(family, 2, "bfloat16", *overrides, tolerance=REROUTED if routed else None)
