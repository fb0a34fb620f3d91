"""The attention backend and the compile gate, which depend on each other."""

from collections.abc import Mapping

import torch

from ftkit.config.schema import Config
from ftkit.errors import UserError
from ftkit.models.attention.backends import BACKENDS, fastest_first
from ftkit.models.description import ModelDescription
from ftkit.plan.fitting import Fit
from ftkit.plan.plan import Choices, CompileMode, Layout
from ftkit.runtime.device import GIB
from ftkit.runtime.world import World

# A rank's matmul work from which compiling pays: about four minutes of two CPU cores, or of a GPU.
_CPU_FLOPS, _ACCELERATOR_FLOPS = 2.5e13, 2e16
_FIXED_SIZES = 3


def backend_obstacles(
    model: ModelDescription,
    dtype: torch.dtype,
    device: torch.device,
    distrusted: Mapping[str, str],
    elsewhere: bool = False,
) -> dict[str, str | None]:
    """For each backend, fastest first, why it cannot run this model here."""
    names = dict.fromkeys((*fastest_first(device), *BACKENDS))
    job = (device, str(dtype).removeprefix("torch."), model.attention_features, model.sizes.head_size)
    return {name: distrusted.get(name) or BACKENDS[name].obstacle(*job, elsewhere) for name in names}


def choose_attention(
    config: Config, obstacles: Mapping[str, str | None], device: torch.device, choices: Choices
) -> str:
    able = [name for name, obstacle in obstacles.items() if obstacle is None]
    if (wanted := config.model.attention) != "auto":
        if wanted not in able:
            raise UserError(
                f"model.attention={wanted} cannot run here: {obstacles[wanted]}. These can: {', '.join(able)}."
            )
        return choices.settle("model.attention", wanted)
    if config.train.compile not in ("auto", False):
        able = [name for name in able if _compiles(name, config.train.compile, device)] or able
    passed = [f"not {name}: {why}" for name, why in obstacles.items() if why][: list(obstacles).index(able[0])]
    return choices.settle("model.attention", able[0], "; ".join(passed) or f"the fastest for this job on {device.type}")


def choose_plain_attention(
    config: Config, model: ModelDescription, plain_because: str, distrusted: Mapping[str, str], choices: Choices
) -> str:
    # transformers' sdpa drops a cap on the scores without a word.
    exact = model.model_class._supports_sdpa and not model.attention_features - {"dropout"}
    able = ["sdpa", "eager"] if exact and "sdpa" not in distrusted else ["eager"]
    if (wanted := config.model.attention) not in ("auto", *able):
        raise UserError(f"model.attention={wanted} cannot run this model: {plain_because}. Use {' or '.join(able)}.")
    return choices.settle("model.attention", able[0] if wanted == "auto" else wanted, "the model's own")


def _compiles(name: str, mode: object, device: torch.device) -> bool:
    graphs = mode == "reduce-overhead" and device.type != "cpu"
    return BACKENDS[name].compiles and (BACKENDS[name].cuda_graphs or not graphs)


def choose_compile(
    config: Config,
    attention: str,
    plain_because: str | None,
    layout: Layout,
    fitted: Fit,
    world: World,
    flops: float,
    choices: Choices,
) -> CompileMode:
    """`flops` is one rank's work over the whole run."""
    wanted = config.train.compile
    # Uncompiled, selective checkpointing watches each operator, and nothing compiled can run under its watch.
    needed = fitted.recomputation == "selective" and not plain_because and BACKENDS[attention].needs_triton
    if wanted is False and needed:
        raise UserError(
            f"train.activation_checkpointing=selective with {attention} attention needs compiled blocks. "
            "Use train.compile=true, or train.activation_checkpointing=true."
        )
    if wanted is False:
        return choices.settle("train.compile", False)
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
        obstacle, remedy = _replay_obstacle(layout, fitted, world), "train.compile=true"
    if wanted != "auto":
        if obstacle:
            raise UserError(f"train.compile={str(wanted).lower()} cannot work: {obstacle}. Use {remedy}.")
        return choices.settle("train.compile", wanted)
    if needed and not obstacle:
        return choices.settle("train.compile", True, f"selective checkpointing needs it with {attention} attention")
    pays = flops >= (_CPU_FLOPS if world.device.type == "cpu" else _ACCELERATOR_FLOPS)
    reason = obstacle or f"the run is {'long enough' if pays else 'too short'} to win back the time to compile"
    return choices.settle("train.compile", pays and not obstacle, reason)


def _replay_obstacle(layout: Layout, fitted: Fit, world: World) -> str | None:
    if layout.ep > 1:
        return "EP's dispatch has sizes that change, and stays outside CUDA graphs"
    if layout.cp > 1:
        return "under CP, the number of keys that a rank reads changes with each micro-batch"
    if world.device.type == "cpu":
        return None
    if fitted.recomputation in (True, "offload"):
        return "this run recomputes whole blocks (train.activation_checkpointing), which fails under CUDA graphs"
    if layout.cpu_offload or not fitted.keep_gathered:
        key = "parallel.cpu_offload=true" if layout.cpu_offload else "parallel.keep_gathered=false"
        return f"CUDA graphs need the whole weights at fixed addresses, which {key} rules out"
    if fitted.memory > world.memory:
        return f"CUDA graphs need the whole weights on each rank, and then a step takes {fitted.memory / GIB:.1f} GiB"
    return None


def fixed_sizes(largest: int, multiple: int) -> tuple[int, ...]:
    """A few lengths, evenly spaced, of which the last holds any micro-batch."""
    unit = multiple * (128 if largest >= 1024 * multiple else 8)
    return tuple(sorted({-(-largest * step // (_FIXED_SIZES * unit)) * unit for step in range(1, _FIXED_SIZES + 1)}))
