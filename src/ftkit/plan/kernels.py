"""Choosing the attention backend, the recurrent kernel and whether to compile, which depend on each other."""

from collections.abc import Mapping

import torch

from ftkit.config.schema import Config
from ftkit.errors import UserError
from ftkit.kernels import fla
from ftkit.kernels.attention.backends import BACKENDS, WIDEST_FUSED_HEAD, fastest_first
from ftkit.models.description import ModelDescription
from ftkit.plan.fitting import Fit
from ftkit.plan.memory import MemoryModel
from ftkit.plan.plan import Choices, CompileMode
from ftkit.runtime.device import GIB
from ftkit.runtime.world import World

# A rank's matmul work from which compiling pays: about four minutes of two CPU cores, or of a GPU.
_CPU_FLOPS, _ACCELERATOR_FLOPS = 2.5e13, 2e16
_FIXED_SIZES = 3


def backend_obstacles(
    model: ModelDescription,
    dtype: torch.dtype,
    device: torch.device,
    ruled_out: Mapping[str, str],
    elsewhere: bool = False,
    has_images: bool = False,
) -> dict[str, str | None]:
    """Return, for each attention backend from the fastest, why it cannot run this model here, or None."""
    names = dict.fromkeys((*fastest_first(device), *BACKENDS))
    job = (device, str(dtype).removeprefix("torch."), model.features_needed(has_images), fused_head_size(model))
    return {name: ruled_out.get(name) or BACKENDS[name].obstacle(*job, elsewhere) for name in names}


def fused_head_size(model: ModelDescription) -> int:
    """Return the largest head size that the run's backend must take. Layers with heads over 256 get another."""
    return max([size for size in model.sizes.head_sizes if size <= WIDEST_FUSED_HEAD] or model.sizes.head_sizes)


def choose_wide_attention(model: ModelDescription, attention: str, compiles: bool, choices: Choices) -> str | None:
    """Choose a backend for the layers whose heads are too large for `attention`. Return None if there are none."""
    if (largest := BACKENDS[attention].largest_head) is None or model.sizes.head_size <= largest:
        return None
    name = "eager" if compiles or model.attention_features - BACKENDS["sdpa"].features else "sdpa"
    return choices.record("attention of large heads", name, f"{attention} has no kernel for {model.sizes.head_size}")


def choose_scan(
    model: ModelDescription, dtype: torch.dtype, world: World, ruled_out: Mapping[str, str], choices: Choices
) -> str | None:
    """Choose the kernel of the recurrent layers: `fla` or `torch`. Return None if no layer has a recurrence."""
    if not any(layer.state_shape for layer in model.recurrent):
        return None
    obstacle = ruled_out.get("fla")
    if world.device.type != "cuda" or dtype != torch.bfloat16:
        obstacle = "flash-linear-attention runs only on CUDA, in bfloat16"
    elif world.elsewhere or not fla.is_installed():
        obstacle = "flash-linear-attention is several times faster: pip install 'ftkit[recurrent]'"
    return choices.record("recurrent kernel", "torch" if obstacle else "fla", obstacle or "flash-linear-attention")


def choose_attention(
    config: Config, obstacles: Mapping[str, str | None], device: torch.device, choices: Choices
) -> str:
    """Resolve `model.attention` on the fast path: the backend that was asked for, or the fastest that can run."""
    able = [name for name, obstacle in obstacles.items() if obstacle is None]
    if (wanted := config.model.attention) != "auto":
        if wanted not in able:
            raise UserError(
                f"model.attention={wanted} cannot run here: {obstacles[wanted]}. These can: {', '.join(able)}."
            )
        return choices.record("model.attention", wanted)
    if config.train.compile not in ("auto", False):
        able = [name for name in able if _compiles(name, config.train.compile, device)] or able
    passed = [f"not {name}: {why}" for name, why in obstacles.items() if why][: list(obstacles).index(able[0])]
    return choices.record("model.attention", able[0], "; ".join(passed) or f"the fastest for this job on {device.type}")


def choose_plain_attention(
    config: Config, model: ModelDescription, plain_because: str, ruled_out: Mapping[str, str], choices: Choices
) -> str:
    """Resolve `model.attention` on the plain path, to one of transformers' own implementations."""
    # transformers' sdpa drops a cap on the scores without a word.
    exact = model.model_class._supports_sdpa and not model.attention_features - {"dropout"}
    able = ["sdpa", "eager"] if exact and "sdpa" not in ruled_out else ["eager"]
    if (wanted := config.model.attention) not in ("auto", *able):
        raise UserError(f"model.attention={wanted} cannot run this model: {plain_because}. Use {' or '.join(able)}.")
    return choices.record("model.attention", able[0] if wanted == "auto" else wanted, "the model's own")


def _compiles(name: str, mode: object, device: torch.device) -> bool:
    """Return whether a backend works under this value of `train.compile`."""
    graphs = mode == "reduce-overhead" and device.type != "cpu"
    return BACKENDS[name].compiles and (BACKENDS[name].cuda_graphs or not graphs)


def choose_compile(
    config: Config,
    attention: str,
    plain_because: str | None,
    memory: MemoryModel,
    fitted: Fit,
    world: World,
    flops: float,
    choices: Choices,
) -> CompileMode:
    """Resolve `train.compile`, or refuse a value that cannot work. `flops` is one rank's work over the whole run."""
    wanted = config.train.compile
    # Uncompiled, selective checkpointing is a dispatch mode, under which nothing compiled can run.
    needed = fitted.recomputation == "selective" and not plain_because and BACKENDS[attention].needs_triton
    if wanted is False and needed:
        raise UserError(
            f"train.activation_checkpointing=selective with {attention} attention needs compiled blocks. "
            "Use train.compile=true, or train.activation_checkpointing=true."
        )
    if wanted is False:
        return choices.record("train.compile", False)
    obstacle, remedy = None, "train.compile=false"
    if plain_because:
        obstacle = f"the plain path has no stable shapes, and this model takes it since {plain_because}"
    elif world.compiler_lacks:
        obstacle = f"it needs {world.compiler_lacks}"
    elif not _compiles(attention, wanted, world.device):
        obstacle = f"{attention} attention would compile again for each mix of lengths"
        here = [name for name in fastest_first(world.device) if _compiles(name, wanted, world.device)]
        remedy = f"model.attention={' or '.join(here)}, or {remedy}"
    elif wanted == "reduce-overhead":
        obstacle, remedy = _cuda_graphs_obstacle(memory, fitted, world), "train.compile=true"
    if wanted != "auto":
        if obstacle:
            raise UserError(f"train.compile={str(wanted).lower()} cannot work: {obstacle}. Use {remedy}.")
        return choices.record("train.compile", wanted)
    if needed and not obstacle:
        return choices.record("train.compile", True, f"selective checkpointing needs it with {attention} attention")
    pays = flops >= (_CPU_FLOPS if world.device.type == "cpu" else _ACCELERATOR_FLOPS)
    reason = obstacle or f"the run is {'long enough' if pays else 'too short'} to win back the time to compile"
    return choices.record("train.compile", pays and not obstacle, reason)


def _cuda_graphs_obstacle(memory: MemoryModel, fitted: Fit, world: World) -> str | None:
    """Return why this run cannot use CUDA graphs, or None."""
    layout = memory.layout
    if layout.ep > 1:
        return "EP's dispatch has sizes that change, and stays outside CUDA graphs"
    if layout.cp > 1:
        return "under CP, the number of keys that a rank reads changes with each micro-batch"
    if fitted.tile_tokens:
        return "the number of tiles changes with each micro-batch"
    if memory.sizes.recurrent_layers:
        return "recurrent layers lay each micro-batch out in a shape of its own"
    if world.device.type == "cpu":
        return None
    if memory.sizes.head_size > WIDEST_FUSED_HEAD:
        return f"no kernel that can be recorded takes heads of size {memory.sizes.head_size}"
    if memory.sizes.experts:
        return "the experts' grouped matmul cannot be recorded in a CUDA graph"
    if fitted.recomputation in (True, "offload"):
        return "this run recomputes whole blocks (train.activation_checkpointing), which fails under CUDA graphs"
    if any(memory.gathered_each_pass(fitted.keep_gathered)):
        key = "parallel.cpu_offload=true" if layout.cpu_offload else "parallel.keep_gathered=false"
        return f"CUDA graphs need the whole weights at fixed addresses, which {key} rules out"
    if fitted.memory > world.memory:
        return f"CUDA graphs need the whole weights on each rank, and then a step takes {fitted.memory / GIB:.1f} GiB"
    return None


def fixed_sizes(largest: int, multiple: int) -> tuple[int, ...]:
    """Return a few evenly spaced lengths to pad micro-batches to. The last one holds `largest` tokens."""
    unit = multiple * (128 if largest >= 1024 * multiple else 8)
    return tuple(sorted({-(-largest * step // (_FIXED_SIZES * unit)) * unit for step in range(1, _FIXED_SIZES + 1)}))
