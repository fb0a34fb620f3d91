"""Every key that a run accepts, with its default. Each dataclass is one section, such as `model` or `train`."""

from dataclasses import dataclass, field
from typing import Literal

from ftkit.config.dataset import DatasetConfig
from ftkit.config.fields import Holds, key
from ftkit.config.grpo import GrpoConfig
from ftkit.config.lora import LoraConfig
from ftkit.config.objectives import ClassifierConfig, DpoConfig, KdConfig, MlmConfig, RewardConfig
from ftkit.config.tracking import SamplesConfig, TensorBoardConfig, WandbConfig
from ftkit.errors import UserError

Auto = Literal["auto"]
# The sections of the bundled recipes. Every config has them all, as stored configs and checkpoints do.
RECIPE_SECTIONS = ("dpo", "mlm", "kd", "grpo", "classifier", "reward")


@dataclass(frozen=True)
class ModelConfig:
    """The base model, and how it is loaded."""

    path: str = key("HuggingFaceTB/SmolLM2-135M-Instruct", "Folder or hub id", holds=Holds.INPUT)
    revision: str | None = key(None, "Branch, tag or commit on the hub", holds=Holds.INPUT)
    dtype: Literal["auto", "bfloat16", "float32"] = key(
        "auto", "Of the base weights and activations. Adapters and optimizer state are float32"
    )
    attention: Literal["auto", "eager", "sdpa", "flex", "flash"] = key("auto", "Attention backend")
    vision_encoder: Literal["frozen", "lora", "full"] = key("frozen", "How the vision encoder is trained")
    projector: Literal["frozen", "lora", "full"] = key("frozen", "How the multimodal projector is trained")
    quantization: Literal["nf4"] | None = key(None, "Hold the blocks' frozen matrices in four bits")
    text_only: bool = key(False, "Load only a multimodal model's language model, as `AutoModelForCausalLM` does")
    vocab_size: int | None = key(
        None, "Rows of the embeddings and the head, if an adapter resized them", at_least=1, at_most=2**24
    )
    allow_other_weights: bool = key(False, "Use an adapter on other base weights than it was trained on")


@dataclass(frozen=True)
class TrainConfig:
    """The length of the run, its batches, and the ways to save memory and time."""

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
    tile_tokens: Auto | int | None = key(
        "auto", "Most tokens that an MLP or a norm takes at a time, to fit long examples; null is all", at_least=2
    )
    compile: Literal["auto", "reduce-overhead", "max-autotune"] | bool = key("auto", "Compile each block")
    self_check: Literal["fallback", "error", "off"] = key(
        "fallback", "What happens when the fast path disagrees with plain transformers at start-up"
    )


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer, and gradient clipping."""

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
    """The learning rate's schedule."""

    name: Literal["cosine", "linear", "constant"] = key("cosine", "Shape of the schedule after the warm-up")
    warmup_steps: Auto | int = key("auto", "Steps of linear warm-up; `auto` is 3% of the run", at_least=0)
    warmup_ratio: float | None = key(
        None, "In place of `warmup_steps`: the warm-up's share of the run, rounded up", at_least=0, at_most=1
    )

    def __post_init__(self) -> None:
        if self.warmup_steps != "auto" and self.warmup_ratio is not None:
            raise UserError("lr_scheduler.warmup_steps and lr_scheduler.warmup_ratio are both set. Keep one.")


@dataclass(frozen=True)
class ParallelConfig:
    """The degrees of the device mesh, and where the frozen weights are kept."""

    dp_shard: Auto | int = key(
        "auto", "Data-parallel degree, over which FSDP may shard; `auto` takes the ranks that are left", at_least=1
    )
    dp_replicate: int = key(1, "Copies of the sharded model (HSDP)", at_least=1)
    tp: int = key(1, "Tensor-parallel degree", at_least=1)
    cp: int = key(1, "Context-parallel degree", at_least=1)
    ep: Auto | int = key(
        "auto", "Ranks that the experts are spread over; `auto` is the fastest degree that fits", at_least=1
    )
    cpu_offload: bool = key(False, "Keep the blocks' weights and the optimizer state in host memory")
    keep_gathered: Auto | bool = key("auto", "Keep the frozen weights whole on each rank; false shards them with FSDP")
    timeout_minutes: float = key(10.0, "How long a collective waits for the other ranks", above=0, at_most=1e7)


@dataclass(frozen=True)
class CheckpointConfig:
    """When checkpoints are saved, and which ones stay."""

    every_steps: int | None = key(None, "Steps between checkpoints; there is always one at the end", at_least=1)
    every_minutes: float | None = key(15.0, "Also save when the last checkpoint is this old", above=0)
    keep_last: int | None = key(2, "How many checkpoints stay; null keeps all", at_least=1)
    keep_best: bool = key(
        False, "Keep the adapter that validates best in `best/`. `eval.select` and `.patience` imply it"
    )


@dataclass(frozen=True)
class EvalConfig:
    """Validation during the run."""

    every_steps: int | None = key(None, "Steps between validations, beside those at both ends", at_least=1)
    metrics: tuple[str, ...] = key(
        (),
        "Scorers of the answers generated at each validation: built-in ones, or `FILE.py:function`",
        holds=Holds.CODE,
    )
    max_new_tokens: int | None = key(None, "Longest answer for `metrics`; null is as in `ftkit eval`", at_least=1)
    select: str = key("loss", "What `best/` and `patience` go by: `loss`, or a metric's name", holds=Holds.NAME)
    patience: int | None = key(None, "Stop after this many validations with no new best", at_least=1)


@dataclass(frozen=True)
class ProfilerConfig:
    """Tracing steps with `torch.profiler`."""

    enabled: bool = key(False, "Write a trace of each rank to `profile/` in the run's folder")
    skip_steps: int = key(2, "Steps before the trace starts", at_least=0)
    steps: int = key(1, "Steps in the trace", at_least=1)


@dataclass(frozen=True)
class Config:
    """A run's whole config. A user's recipe gets a subclass that also has its section."""

    recipe: str = key("lora_distributed", "A bundled recipe, or the path of a `.py` file", holds=Holds.CODE)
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
        None,
        "`auto` continues the run in `output_dir`, or starts it; or the path of a checkpoint, a run or an adapter",
        holds=Holds.INPUT,
    )
    output_dir: str | None = key(
        None, "Where the run is written; null is `runs/<model>-<recipe>-<time>`", holds=Holds.DESTINATION
    )
    seed: int = key(0, "Seeds the adapters, the order of the data and dropout", at_least=0, below=2**63)
    device: str = key("auto", "`auto`, `cpu`, or an accelerator type such as `cuda`", holds=Holds.NAME)
    dpo: DpoConfig = field(default_factory=DpoConfig)
    mlm: MlmConfig = field(default_factory=MlmConfig)
    kd: KdConfig = field(default_factory=KdConfig)
    grpo: GrpoConfig = field(default_factory=GrpoConfig)
    classifier: ClassifierConfig = field(default_factory=ClassifierConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    samples: SamplesConfig = field(default_factory=SamplesConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    tensorboard: TensorBoardConfig = field(default_factory=TensorBoardConfig)

    @property
    def keeps_best(self) -> bool:
        """Whether the run keeps `best/`. To say how the best step is chosen, or to stop after it, is to ask for it."""
        return self.checkpoint.keep_best or self.eval.select != "loss" or self.eval.patience is not None
