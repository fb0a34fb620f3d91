"""Formatting the result of `ftkit plan`, as text and as JSON."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from ftkit.dry_run.allocations import KINDS
from ftkit.dry_run.predict import DryRun, Prediction
from ftkit.dry_run.search import Keys
from ftkit.dry_run.traffic import PAYLOADS
from ftkit.runtime.device import GIB
from ftkit.runtime.log import printable


def as_json(dry_run: DryRun, longest: bool = False) -> dict[str, Any]:
    """Return the object that `--json` prints. Its top level describes the run as it is configured."""
    job, recommended = dry_run.job, dry_run.recommended
    return _fields(dry_run.configured) | {
        "total_parameters": job.model.sizes.parameters,
        "trainable_parameters": dry_run.trainable_parameters,
        "world_size": job.world.size,
        "device": job.world.device.type,
        "device_memory_gib": _gib(job.world.memory),
        "model_source": job.model_source,
        "lengths": job.lengths.source,
        **({"longest": job.lengths.work.longest_sequence * dry_run.configured.fits} if longest else {}),
        "recommended": recommended and {"overrides": _words(dry_run.overrides)} | _fields(recommended),
        "alternatives": [
            {"what": what, "world_size": size, "overrides": _words(keys), "estimated_memory_gib": _gib(memory)}
            for what, size, keys, memory in dry_run.alternatives
        ],
        "notes": list(_notes(dry_run)),
    }


def _fields(prediction: Prediction) -> dict[str, Any]:
    """Return the JSON fields of one prediction."""
    plan, trace = prediction.plan, prediction.trace
    return {
        "fits": prediction.fits,
        "peak_memory_gib": _gib(prediction.peak),
        "uneven_routing_memory_gib": _gib(prediction.worst_peak),
        "parallel": dataclasses.asdict(plan.layout),
        "activation_checkpointing": plan.recomputation,
        "micro_batch_tokens": plan.packing.micro_batch_tokens,
        "tile_tokens": plan.tile_tokens or None,
        "micro_batches": prediction.micro_batches,
        "share_prefixes": plan.packing.share_prefixes,
        "keep_gathered": plan.keep_gathered,
        "dtype": str(plan.dtype).removeprefix("torch."),
        "memory_gib": trace and {kind: _gib(size) for kind, size in trace.memory.items()},
        "host_memory_gib": trace and _gib(trace.on_host),
        "communicated_bytes": trace and trace.sent | {"total": sum(trace.sent.values())},
        "estimated_memory_gib": _gib(plan.memory),
    }


def as_text(dry_run: DryRun, longest: bool = False) -> str:
    """Return the report for the terminal: the job, a table of the predictions, and the verdict."""
    job, configured, recommended = dry_run.job, dry_run.configured, dry_run.recommended
    world, stored = job.world, job.config.model.quantization or str(configured.plan.dtype).removeprefix("torch.")
    shown = {"As configured": configured}
    if recommended and recommended is not configured:
        shown["Recommended"] = recommended
    lines = [
        f"Model       {job.config.model.path} in {stored}, from {job.model_source}",
        f"Parameters  {job.model.sizes.parameters:,}, and {dry_run.trainable_parameters:,} to train",
        f"Lengths     {job.lengths.source}",
        f"Ranks       {world.size} × {world.device.type}, {world.memory / GIB:.4g} GiB each",
        "",
        *_table(shown),
        "",
        *_verdict(dry_run),
        *(f"Note: {note}." for note in _notes(dry_run)),
    ]
    if longest:
        length = job.lengths.work.longest_sequence
        found = f"The longest sequence that fits has {length:,} tokens: dataset.max_seq_len={length}"
        lines.append(found if configured.fits else f"With these keys, not even {length:,} tokens fit.")
    return printable("\n".join(lines))


def _table(shown: Mapping[str, Prediction]) -> Iterator[str]:
    """Yield the lines of a table with a column for each prediction."""
    columns = [{"": title} | _column(prediction) for title, prediction in shown.items()]
    widths = [max(map(len, column.values())) for column in columns]
    for name in max(columns, key=len):
        cells = (column.get(name, "").rjust(width) for column, width in zip(columns, widths, strict=True))
        yield f"{name:<30}{'    '.join(cells)}"


def _column(prediction: Prediction) -> dict[str, str]:
    """Return one prediction's cells, by the titles of their rows."""
    plan, trace = prediction.plan, prediction.trace
    degrees = [f"{name} {size}" for name, size in vars(plan.layout).items() if type(size) is int and size > 1]
    column = {
        "layout": ", ".join(degrees + ["cpu_offload"] * plan.layout.cpu_offload) or "one rank",
        "activation checkpointing": _value(plan.recomputation) + ", tiled" * bool(plan.tile_tokens),
        "micro-batches a step": f"{prediction.micro_batches} × {prediction.tokens:,} tokens",
        "shared prefixes": _value(plan.packing.share_prefixes),
        "frozen weights": "sharded" if any(plan.layout.gathers(plan.keep_gathered)) else "resident",
        "a rank's peak memory": _size(prediction.peak),
    }
    if trace:
        column |= {f"  {kind}": _size(trace.memory[kind]) for kind in KINDS}
    if plan.routing_margin:
        column["with twice the routed tokens"] = _size(prediction.worst_peak)
    if trace:
        column |= {"a rank's host memory": _size(trace.on_host)} if trace.on_host else {}
        column["a rank sends, each step"] = _size(sum(trace.sent.values()))
        column |= {f"  {payload} ": _size(trace.sent[payload]) for payload in PAYLOADS}
    return column


def _verdict(dry_run: DryRun) -> Iterator[str]:
    """Yield the sentences that say whether the run fits, and with which keys."""
    configured, recommended = dry_run.configured, dry_run.recommended
    outcome = "fits" if configured.comfortable else "just fits" if configured.fits else "does not fit"
    taken = f"its tensors take {_size(configured.worst_peak)} of {_size(configured.capacity)} on each rank"
    no_margin = not configured.fits and configured.worst_peak <= configured.capacity
    yield f"The run {outcome}: {taken}{', which leaves too little for the runtime' * no_margin}."
    if recommended is None:
        yield "No layout of these ranks fits it."
    else:
        same = "Keep these settings" if recommended is configured else "Recommended, with the same result"
        yield f"{same}:\n  {' '.join(_words(dry_run.overrides))}"
    for what, _, keys, memory in dry_run.alternatives:
        yield f"It would fit with {what}, in about {_size(memory)}:\n  {' '.join(_words(keys))}"


def _notes(dry_run: DryRun) -> Iterator[str]:
    """Yield what a reader of the figures should know, such as which of them are only estimates."""
    job, configured = dry_run.job, dry_run.configured
    if configured.trace is None:
        yield "the model or the objective reads the values of tensors and cannot be traced, so memory is an estimate"
    if (idle := configured.plan.layout.data_parallel - job.config.train.global_batch_size) > 0:
        yield (
            f"train.global_batch_size={job.config.train.global_batch_size} leaves {idle} of "
            f"{configured.plan.layout.data_parallel} data-parallel ranks without an example"
        )
    for choice in (each for each in configured.plan.choices if each.key == "generation"):
        yield f"the run generates {choice.value} {choice.reason}"
    if job.lengths.work.image_share:
        yield "the vision encoder's activations are a rough estimate, not traced"
    if held := job.work.held_on(job.world):
        yield f"the activations include {_size(held)} that the objective holds, such as a reward model on rank 0"
    for each in job.frozen:
        yield f"the weights include the {each.declared.name}'s {each.description.sizes.parameters:,} parameters"


def _words(keys: Keys) -> list[str]:
    return [f"{key}={_value(value)}" for key, value in keys.items()]


def _value(value: Any) -> str:
    return str(value).lower()


def _gib(size: float) -> float:
    return float(f"{size / GIB:.5g}")


def _size(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB" if size else "0"
