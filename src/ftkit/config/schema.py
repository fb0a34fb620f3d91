"""Every key that a run accepts, with its default."""

from dataclasses import dataclass, field
from typing import Literal

from ftkit.config.dataset import DatasetConfig
from ftkit.config.fields import key
from ftkit.config.lora import LoraConfig
from ftkit.config.objectives import DpoConfig, KdConfig, MlmConfig
from ftkit.config.tracking import SamplesConfig, TensorBoardConfig, WandbConfig

Auto = Literal["auto"]


@dataclass(frozen=True)
class ModelConfig:
    path: str = key("HuggingFaceTB/SmolLM2-135M-Instruct", "Folder or hub id")
    revision: str | None = key(None, "Branch, tag or commit on the hub")
    dtype: Literal["auto", "bfloat16", "float32"] = key(
        "auto", "Of the base weights and activations. Adapters and optimizer state are float32"
    )
    attention: Literal["auto", "eager", "sdpa", "flex", "flash"] = key("auto", "Attention backend")
    vision_encoder: Literal["frozen", "lora", "full"] = key("frozen", "How the vision encoder is trained")
    projector: Literal["frozen", "lora", "full"] = key("frozen", "How the multimodal projector is trained")
    quantization: Literal["nf4"] | None = key(None, "Hold the blocks' frozen matrices in four bits")


@dataclass(frozen=True)
class TrainConfig:
    epochs: int = key(1, "Passes over the data", at_least=1)
    max_steps: int | None = key(None, "When set, the run's length, over as many epochs as it needs", at_least=1)
    max_steps_per_epoch: int | None = key(None, "An epoch ends after this many steps", at_least=1)
    drop_last: bool = key(False, "Leave out an epoch's short last step, unless it is the only one")
    global_batch_size: int = key(16, "Examples in one optimizer step, over all ranks", at_least=1)
    micro_batch_tokens: Auto | int = key(
        "auto", "Most tokens that one rank takes at a time; a longer example goes alone", at_least=1
    )
    activation_checkpointing: Literal["auto", "selective", "offload"] | bool = key(
        "auto", "Recompute activations in the backward pass to save memory"
    )
    compile: Literal["auto", "reduce-overhead", "max-autotune"] | bool = key("auto", "Compile each block")
    self_check: Literal["fallback", "error", "off"] = key(
        "fallback", "What happens when the fast path disagrees with plain transformers at start-up"
    )


@dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["adamw", "sgd"] = key("adamw", "`sgd` is plain, without momentum")
    lr: float = key(2e-4, "Peak learning rate", at_least=0)
    weight_decay: float = key(0.0, "Weight decay", at_least=0)
    betas: tuple[float, float] = key((0.9, 0.999), "AdamW's decay rates", at_least=0, below=1)
    eps: float = key(1e-8, "AdamW's epsilon", above=0)
    max_grad_norm: float | None = key(1.0, "Clip the global gradient norm to this; null clips nothing", above=0)
    implementation: Literal["auto", "fused", "foreach", "loop"] = key("auto", "Which of torch's kernels steps")
    lora_plus_ratio: float = key(1.0, "LoRA+: the B factors learn this many times as fast as the A factors", above=0)


@dataclass(frozen=True)
class SchedulerConfig:
    name: Literal["cosine", "linear", "constant"] = key("cosine", "Shape of the schedule after the warm-up")
    warmup_steps: Auto | int = key("auto", "Steps of linear warm-up; `auto` is 3% of the run", at_least=0)


@dataclass(frozen=True)
class ParallelConfig:
    dp_shard: Auto | int = key("auto", "FSDP degree; `auto` takes the ranks that are left", at_least=1)
    dp_replicate: int = key(1, "Copies of the sharded model (HSDP)", at_least=1)
    tp: int = key(1, "Tensor-parallel degree", at_least=1)
    cp: int = key(1, "Context-parallel degree", at_least=1)
    ep: Auto | int = key("auto", "Ranks that the experts are spread over; `auto` is `tp`", at_least=1)
    cpu_offload: bool = key(False, "Keep weights, gradients and optimizer state in host memory")
    keep_gathered: Auto | bool = key("auto", "Gather the weights once a step, not twice a micro-batch; needs memory")
    timeout_minutes: float = key(10.0, "How long a collective waits for the other ranks", above=0)


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: int | None = key(None, "Steps between checkpoints; there is always one at the end", at_least=1)
    every_minutes: float | None = key(15.0, "Also save when the last checkpoint is this old", above=0)
    keep_last: int | None = key(2, "How many checkpoints stay; null keeps all", at_least=1)
    keep_best: bool = key(False, "Keep the adapter with the lowest validation loss in `best/`")


@dataclass(frozen=True)
class EvalConfig:
    every_steps: int | None = key(None, "Steps between validations; there is always one at the end", at_least=1)


@dataclass(frozen=True)
class ProfilerConfig:
    enabled: bool = key(False, "Write a trace of each rank to `profile/` in the run's folder")
    skip_steps: int = key(2, "Steps before the trace starts", at_least=0)
    steps: int = key(1, "Steps in the trace", at_least=1)


@dataclass(frozen=True)
class Config:
    recipe: str = key("lora_distributed", "A bundled recipe, or the path of a `.py` file")
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    lr_scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    profiler: ProfilerConfig = field(default_factory=ProfilerConfig)
    resume: str | None = key(
        None, "`auto` continues the run in `output_dir`, or starts it; or the path of a checkpoint, a run or an adapter"
    )
    output_dir: str | None = key(None, "Where the run is written; null is `runs/<model>-<recipe>-<time>`")
    seed: int = key(0, "Seeds the adapters, the order of the data and dropout", at_least=0, below=2**63)
    device: str = key("auto", "`auto`, `cpu`, or an accelerator type such as `cuda`")
    dpo: DpoConfig = field(default_factory=DpoConfig)
    mlm: MlmConfig = field(default_factory=MlmConfig)
    kd: KdConfig = field(default_factory=KdConfig)
    samples: SamplesConfig = field(default_factory=SamplesConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    tensorboard: TensorBoardConfig = field(default_factory=TensorBoardConfig)
