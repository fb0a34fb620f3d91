"""The keys that say where and how fast a run goes, and what it logs."""

from ftkit.config.torchtune.reading import COMPONENT, Section

_DTYPES = {"bf16": "bfloat16", "fp32": "float32"}
_LOGGERS = [
    f"torchtune.{module}.metric_logging.{name}Logger"
    for module in ("training", "utils")
    for name in ("Disk", "Stdout", "WandB", "TensorBoard", "Comet", "MLFlow")
]
_COLLATORS = ("padded_collate_sft", "padded_collate_dpo", "padded_collate_tiled_images_and_mask")
_WITHOUT_EFFECT = (
    *("log_every_n_steps", "log_peak_memory_stats", "log_level", "batch_size_val", "cudnn_deterministic_mode"),
    *("save_adapter_weights_only", "enable_async_checkpointing", "save_last_epoch_only", "epochs_to_save"),
    *("custom_sharded_layers", "low_cpu_ram", "optimizer_in_bwd", "fsdp", "memory_efficient_fsdp_wrap"),
    *("tensor_parallel_plan", "parallelize_plan", "enable_loss_parallel", "context_parallel_rotate_method"),
    *("expert_parallel_plan", "fp8_recipe_name", "ac_option"),
)


def read_machine(top: Section) -> None:
    """Convert the top-level keys for the folder, the device, the dtype, compiling, memory and logging."""
    top.carry("output_dir", "output_dir", str)
    top.carry("seed", "seed", int)
    top.carry("save_every_n_steps", "checkpoint.every_steps", int)
    if device := top.take("device", str, None):
        top.set("device", device.partition(":")[0], "device")
    if (dtype := top.take("dtype", str, "fp32")) in _DTYPES:
        top.set("model.dtype", _DTYPES[dtype], "dtype")
    else:
        top.refuse("dtype", f"ftkit trains in bf16 or fp32, not in {dtype}.")
    compiled = top.take("compile", (bool, dict), False)
    top.set("train.compile", compiled.get("model", True) if isinstance(compiled, dict) else compiled, "compile")
    _read_memory(top)
    _read_logger(top.section("metric_logger"))
    _read_profiler(top.section("profiler"))
    if str(top.peek("collate_fn")).removeprefix("torchtune.data.") in _COLLATORS:
        top.ignore("collate_fn")
    top.only("collate_fn", None, "is code that builds the batches, which ftkit does not import.")
    top.only("enable_fp8_training", False, "rounds the matmuls to eight bits, which ftkit does not.")
    top.only(
        "resume_from_checkpoint",
        False,
        "continues from torchtune's own state. Set it to False, convert the adapter with ftkit from-torchtune, and "
        "start from it with lora.init_from. ftkit's own runs continue with resume=auto.",
    )
    if top.take("quantizer", dict, None):
        top.refuse("quantizer", "ftkit has no quantisation-aware training. Remove it to train plain LoRA.")
    top.ignore(*_WITHOUT_EFFECT)


def _read_memory(top: Section) -> None:
    """Convert activation checkpointing, offloading and the data-parallel degrees."""
    recomputation = top.take("enable_activation_checkpointing", bool, False)
    if (mode := top.take("ac_mode", str, None)) and not recomputation:
        recomputation = "selective" if mode == "selective" else True
    if top.take("enable_activation_offloading", bool, False):
        recomputation = "offload"
    top.set("train.activation_checkpointing", recomputation, "enable_activation_checkpointing")
    top.carry("fsdp_cpu_offload", "parallel.cpu_offload", bool)
    if not top.take("fsdp_reshard_after_forward", bool, True):
        top.set("parallel.keep_gathered", True, "fsdp_reshard_after_forward")
    if (shards := top.take("data_parallel_shard_dim", int, -1)) != -1:
        top.set("parallel.dp_shard", shards, "data_parallel_shard_dim")
    top.carry("data_parallel_replicate_dim", "parallel.dp_replicate", int)
    if (experts := top.take("expert_parallel_dim", int, 1)) != 1:
        top.set("parallel.ep", experts, "expert_parallel_dim")


def _read_logger(logger: Section) -> None:
    """Convert `metric_logger`."""
    kind = logger.component(_LOGGERS, "loggers") if logger else None
    if kind == "WandBLogger":
        logger.carry("project", "wandb.project", str, "torchtune")
        for key in ("entity", "name", "mode"):
            logger.carry(key, f"wandb.{key}", str)
    elif kind == "TensorBoardLogger":
        logger.set("tensorboard.enabled", True, COMPONENT)
    elif kind in ("CometLogger", "MLFlowLogger"):
        logger.differs(COMPONENT, f"ftkit has no {kind}. The metrics go to metrics.jsonl.")
    logger.ignore_rest()


def _read_profiler(profiler: Section) -> None:
    """Convert `profiler`."""
    if profiler.peek(COMPONENT) is not None:
        profiler.component(
            [f"torchtune.{module}.setup_torch_profiler" for module in ("training", "utils")], "profilers"
        )
    if not profiler.take("enabled", bool, False):
        profiler.take_rest()
        return
    profiler.set("profiler.enabled", True, "enabled")
    skipped = profiler.take("wait_steps", int, 5) + profiler.take("warmup_steps", int, 3)
    profiler.set("profiler.skip_steps", skipped, "wait_steps")
    profiler.carry("active_steps", "profiler.steps", int, 2)
    profiler.ignore_rest()
