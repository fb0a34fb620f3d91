"""Choosing the keys that trade memory for time, together: of the combinations that fit, the fastest."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ftkit.config.schema import Config
from ftkit.plan.cost import step_seconds
from ftkit.plan.fitting import Fit, WeightsTooLarge, fit
from ftkit.plan.flops import Flops
from ftkit.plan.memory import MemoryModel
from ftkit.plan.plan import Choices, Layout
from ftkit.plan.workload import Workload
from ftkit.runtime.device import GIB


class Strategy(NamedTuple):
    """One combination: a layout, how a rank's memory is spent, and a step's time by the cost model."""

    memory: MemoryModel
    fit: Fit
    seconds: float
    choices: Choices


def choose_strategy(
    config: Config,
    layouts: Sequence[Layout],
    memory_of: Callable[[Layout], MemoryModel],
    size: int,
    work: Workload,
    together: bool,
    sharing: bool,
    flops: Flops,
    choices: Choices,
) -> Strategy:
    """Choose `parallel.ep`, `parallel.keep_gathered`, the micro-batch size and activation checkpointing.

    `layouts` differ in `ep` alone, and `size` is one rank's memory. `together` and `sharing` say whether examples are
    packed and share their prefixes. Where nothing fits, the combination that needs the least memory is taken.
    """
    strategies, refusals = [], []
    for memory in map(memory_of, layouts):
        for keep_gathered in _keep_gathered_options(config, memory):
            own = Choices()
            try:
                fitted = fit(config, memory, keep_gathered, size, work, together, sharing, own)
            except WeightsTooLarge as refusal:
                refusals.append(refusal)
                continue
            seconds = step_seconds(memory, fitted, work, config.train.global_batch_size, together, flops)
            strategies.append(Strategy(memory, fitted, seconds, own))
    if not strategies:
        raise min(refusals, key=lambda refusal: refusal.lacking)
    fitting = [strategy for strategy in strategies if strategy.fit.has_room]
    best = (
        min(fitting, key=lambda strategy: strategy.seconds)
        if fitting
        else min(strategies, key=lambda strategy: strategy.fit.worst_memory)
    )
    choices.record("parallel.ep", best.memory.layout.ep, _why_ep(config, best, len(layouts) > 1))
    choices.extend(best.choices)
    choices.record("parallel.keep_gathered", best.fit.keep_gathered, _why_keep_gathered(config, best, fitting))
    return best


def _keep_gathered_options(config: Config, memory: MemoryModel) -> tuple[bool, ...]:
    """Return the values of `parallel.keep_gathered` to try."""
    if config.parallel.keep_gathered != "auto":
        return (config.parallel.keep_gathered,)
    if memory.layout.cpu_offload:
        return (False,)
    uses_cuda_graphs = config.train.compile == "reduce-overhead" and memory.on_accelerator
    return (True,) if uses_cuda_graphs or not any(memory.gathered_each_pass(False)) else (True, False)


def _why_ep(config: Config, strategy: Strategy, had_a_choice: bool) -> str:
    """Return the reason to show for the chosen degree of EP."""
    if config.parallel.ep != "auto":
        return "as asked"
    if not strategy.memory.sizes.experts:
        return "the model has no routed experts"
    if not had_a_choice:
        return "the only degree that can run"
    return "the fastest degree that fits" if strategy.fit.has_room else "the degree that needs least memory"


def _why_keep_gathered(config: Config, strategy: Strategy, fitting: Sequence[Strategy]) -> str:
    """Return the reason to show for keeping the frozen weights resident, or for sharding them."""
    if config.parallel.keep_gathered != "auto":
        return "as asked"
    weights = f"{strategy.memory.weights(keep_gathered=True) / GIB:.1f} GiB of frozen weights"
    if strategy.fit.keep_gathered:
        return f"each rank holds its {weights}, and none are sent"
    if strategy.memory.layout.cpu_offload:
        return "the weights are offloaded"
    if any(each.fit.keep_gathered for each in fitting):
        return f"{weights} would leave so little room that gathering them is faster"
    return f"there is no room for {weights} on each rank"
