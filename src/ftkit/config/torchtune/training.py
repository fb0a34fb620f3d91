"""The objective, the optimizer, the schedule and the size of a step."""

from ftkit.config.torchtune.model import read_checkpointer, read_teacher
from ftkit.config.torchtune.reading import COMPONENT, Section
from ftkit.errors import UserError

_CROSS_ENTROPY = (
    "torch.nn.CrossEntropyLoss",
    "torchtune.modules.loss.CEWithChunkedOutputLoss",
    "torchtune.modules.loss.LinearCrossEntropyLoss",
    "torchtune.modules.loss.LigerLinearCrossEntropy",
)
_PREFERENCE = [
    f"torchtune.{module}.{name}"
    for module in ("rlhf.loss", "modules.rlhf.loss", "modules.loss")
    for name in ("DPOLoss", "RSOLoss")
]
_FORWARD_KL = ("torchtune.modules.loss.ForwardKLLoss", "torchtune.modules.loss.ForwardKLWithChunkedOutputLoss")
_OPTIMIZERS = (
    *(f"torch.optim.{name}" for name in ("AdamW", "Adam", "SGD")),
    *(f"bitsandbytes.optim.{paged}AdamW{bits}" for paged in ("", "Paged") for bits in ("", "32bit", "8bit")),
    *(f"torchao.{module}.AdamW8bit" for module in ("optim", "prototype.low_bit_optim")),
)
_COSINE = [
    f"torchtune.{module}.get_cosine_schedule_with_warmup"
    for module in ("training.lr_schedulers", "training", "modules")
]


def read_objective(top: Section) -> None:
    """Convert the loss, and choose the recipe by it. torchtune itself takes the recipe from the command line."""
    loss = top.section("loss")
    kind = loss.component((*_CROSS_ENTROPY, *_PREFERENCE), "losses") if loss else None
    recipe = "qlora_distributed" if "model.quantization" in top.findings.keys else "lora_distributed"
    if kind in ("DPOLoss", "RSOLoss"):
        recipe = "lora_dpo_distributed"
        loss.set("dpo.loss", "sigmoid" if kind == "DPOLoss" else "hinge", COMPONENT)
        loss.carry("beta" if kind == "DPOLoss" else "gamma", "dpo.beta", float, 0.1)
        if kind == "DPOLoss":
            loss.carry("label_smoothing", "dpo.label_smoothing", float, 0.0)
    elif top.peek("teacher_model") is not None:
        recipe = "lora_kd_distributed"
        _read_distillation(top)
    loss.only("label_smoothing", 0, "smooths the labels, which ftkit's cross-entropy does not.")
    _finish_loss(loss)
    top.findings.keys["recipe"] = recipe


def _read_distillation(top: Section) -> None:
    """Convert the teacher and the distillation loss."""
    read_teacher(top.section("teacher_model"))
    read_checkpointer(top.section("teacher_checkpointer", required=True), "kd.teacher")
    top.carry("kd_ratio", "kd.ratio", float, 0.5)
    loss = top.section("kd_loss", required=True)
    if loss.component(_FORWARD_KL, "distillation losses"):
        loss.set("kd.temperature", 1.0, COMPONENT)
        loss.differs(COMPONENT, "the logged loss leaves out the teacher's entropy. The gradients are the same.")
    _finish_loss(loss)


def _finish_loss(loss: Section) -> None:
    loss.only("ignore_index", -100, "would train on the tokens that the data masks.")
    loss.ignore("num_output_chunks", "mask_ignored_tokens", "tp_enabled")
    loss.finish()


def read_optimizer(top: Section) -> None:
    """Convert `optimizer` and gradient clipping."""
    optimizer = top.section("optimizer", required=True)
    if (kind := optimizer.component(_OPTIMIZERS, "optimizers")) is not None:
        optimizer.set("optimizer.name", "sgd" if kind == "SGD" else "adamw", COMPONENT)
        optimizer.carry("lr", "optimizer.lr", float, 1e-3)
        if kind == "Adam" and optimizer.peek("weight_decay"):
            optimizer.refuse("weight_decay", "Adam adds it to the gradient, and ftkit decouples it. Use AdamW.")
        optimizer.carry("weight_decay", "optimizer.weight_decay", float, 0.01 if "AdamW" in kind else 0.0)
        optimizer.carry("betas", "optimizer.betas", list)
        optimizer.carry("eps", "optimizer.eps", float)
        if kind.endswith("8bit"):
            optimizer.differs(COMPONENT, "ftkit keeps AdamW's state in float32, not rounded to eight bits.")
    for key in ("momentum", "dampening", "nesterov", "amsgrad", "maximize"):
        optimizer.only(key, False, "is an option that ftkit's optimizers lack.")
    optimizer.ignore("fused", "foreach", "capturable")
    optimizer.finish()

    # `inf` is torchtune's way to log the norm, which ftkit always does.
    limit = top.take("clip_grad_norm", (float, str), "inf")
    try:
        top.set("optimizer.max_grad_norm", None if float(limit) == float("inf") else float(limit), "clip_grad_norm")
    except ValueError:
        raise UserError(f"clip_grad_norm cannot be {limit!r}. It takes a number, inf or null.") from None


def read_schedule(top: Section) -> None:
    """Convert `lr_scheduler`. Without one, the rate is constant."""
    schedule = top.section("lr_scheduler")
    if not schedule:
        top.findings.keys |= {"lr_scheduler.name": "constant", "lr_scheduler.warmup_steps": 0}
    elif schedule.component(_COSINE, "schedules"):
        schedule.set("lr_scheduler.name", "cosine", COMPONENT)
        schedule.set("lr_scheduler.warmup_steps", schedule.take("num_warmup_steps", int), "num_warmup_steps")
        schedule.only("num_cycles", 0.5, "is not ftkit's cosine, which falls once from the peak to 0.")
    schedule.finish()


def read_steps(top: Section) -> None:
    """Convert the length of the run, and the batch size of a device into that of a step."""
    top.carry("epochs", "train.epochs", int)
    top.carry("max_steps_per_epoch", "train.max_steps_per_epoch", int)
    top.findings.keys["train.drop_last"] = True
    examples = _count(top, "batch_size", None) * _count(top, "gradient_accumulation_steps", 1)
    model_parallel_size = 1  # ranks that work on one batch together
    for theirs, ours in (("tensor_parallel_dim", "parallel.tp"), ("context_parallel_dim", "parallel.cp")):
        if (degree := _count(top, theirs, 1)) > 1:
            top.set(ours, degree, theirs)
            model_parallel_size *= degree
    size = f"${{per_device:{examples}{f',{model_parallel_size}' * (model_parallel_size > 1)}}}"
    for theirs in ("batch_size", "gradient_accumulation_steps"):
        top.set("train.global_batch_size", size, theirs)


def _count(top: Section, key: str, default: int | None) -> int:
    """Take a whole number of 1 or more."""
    count = top.take(key, int) if default is None else top.take(key, int, default)
    if count < 1:
        raise UserError(f"{key} cannot be {count}. It must be at least 1.")
    return count
