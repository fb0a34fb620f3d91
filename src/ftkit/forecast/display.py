"""A forecast as text and as JSON."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from ftkit.forecast.forecast import Forecast, Prediction
from ftkit.forecast.ledger import KINDS
from ftkit.forecast.search import Keys
from ftkit.forecast.traffic import CARGOES
from ftkit.runtime.device import GIB
from ftkit.runtime.log import printable


def as_json(forecast: Forecast) -> dict[str, Any]:
    """The top level is the run as it is configured."""
    job, recommended = forecast.job, forecast.recommended
    return _fields(forecast.configured) | {
        "total_parameters": job.model.sizes.parameters,
        "trainable_parameters": forecast.trainable_parameters,
        "world_size": job.world.size,
        "device": job.world.device.type,
        "device_memory_gib": _gib(job.world.memory),
        "model_source": job.model_source,
        "lengths": job.lengths.source,
        "recommended": recommended and {"overrides": _words(forecast.overrides)} | _fields(recommended),
        "alternatives": [
            {"what": what, "world_size": size, "overrides": _words(keys), "estimated_memory_gib": _gib(memory)}
            for what, size, keys, memory in forecast.alternatives
        ],
        "notes": list(_notes(forecast)),
    }


def _fields(prediction: Prediction) -> dict[str, Any]:
    plan, trace = prediction.plan, prediction.trace
    return {
        "fits": prediction.fits,
        "peak_memory_gib": _gib(prediction.peak),
        "parallel": dataclasses.asdict(plan.layout),
        "activation_checkpointing": plan.recomputation,
        "micro_batch_tokens": plan.packing.micro_batch_tokens,
        "micro_batches": prediction.micro_batches,
        "keep_gathered": plan.keep_gathered,
        "dtype": str(plan.dtype).removeprefix("torch."),
        "memory_gib": trace and {kind: _gib(size) for kind, size in trace.memory.items()},
        "host_memory_gib": trace and _gib(trace.on_host),
        "communicated_bytes": trace and trace.sent | {"total": sum(trace.sent.values())},
        "estimated_memory_gib": _gib(plan.memory),
    }


def as_text(forecast: Forecast) -> str:
    job, configured, recommended = forecast.job, forecast.configured, forecast.recommended
    world, stored = job.world, job.config.model.quantization or str(configured.plan.dtype).removeprefix("torch.")
    shown = {"As configured": configured}
    if recommended and recommended is not configured:
        shown["Recommended"] = recommended
    lines = [
        f"Model       {job.config.model.path} in {stored}, from {job.model_source}",
        f"Parameters  {job.model.sizes.parameters:,}, and {forecast.trainable_parameters:,} to train",
        f"Lengths     {job.lengths.source}",
        f"Ranks       {world.size} × {world.device.type}, {world.memory / GIB:.4g} GiB each",
        "",
        *_table(shown),
        "",
        *_verdict(forecast),
        *(f"Note: {note}." for note in _notes(forecast)),
    ]
    return printable("\n".join(lines))


def _table(shown: Mapping[str, Prediction]) -> Iterator[str]:
    columns = [{"": title} | _column(prediction) for title, prediction in shown.items()]
    widths = [max(map(len, column.values())) for column in columns]
    for name in max(columns, key=len):
        cells = (column.get(name, "").rjust(width) for column, width in zip(columns, widths, strict=True))
        yield f"{name:<28}{'    '.join(cells)}"


def _column(prediction: Prediction) -> dict[str, str]:
    plan, trace = prediction.plan, prediction.trace
    degrees = [f"{name} {size}" for name, size in vars(plan.layout).items() if type(size) is int and size > 1]
    column = {
        "layout": ", ".join(degrees + ["cpu_offload"] * plan.layout.cpu_offload) or "one rank",
        "activation checkpointing": _value(plan.recomputation),
        "micro-batches a step": f"{prediction.micro_batches} × {prediction.tokens:,} tokens",
        "a rank's peak memory": _size(prediction.peak),
    }
    if trace:
        column |= {f"  {kind}": _size(trace.memory[kind]) for kind in KINDS}
        column |= {"a rank's host memory": _size(trace.on_host)} if trace.on_host else {}
        column["a rank sends, each step"] = _size(sum(trace.sent.values()))
        column |= {f"  {cargo} ": _size(trace.sent[cargo]) for cargo in CARGOES}
    return column


def _verdict(forecast: Forecast) -> Iterator[str]:
    configured, recommended = forecast.configured, forecast.recommended
    outcome = "fits" if configured.comfortable else "just fits" if configured.fits else "does not fit"
    taken = f"its tensors take {_size(configured.peak)} of {_size(configured.capacity)} on each rank"
    no_margin = not configured.fits and configured.peak <= configured.capacity
    yield f"The run {outcome}: {taken}{', which leaves too little for the runtime' * no_margin}."
    if recommended is None:
        yield "No layout of these ranks fits it."
    else:
        same = "Keep these settings" if recommended is configured else "Recommended, with the same result"
        yield f"{same}:\n  {' '.join(_words(forecast.overrides))}"
    for what, _, keys, memory in forecast.alternatives:
        yield f"It would fit with {what}, in about {_size(memory)}:\n  {' '.join(_words(keys))}"


def _notes(forecast: Forecast) -> Iterator[str]:
    job, configured = forecast.job, forecast.configured
    if configured.trace is None:
        yield "this model's code reads the values of its activations and cannot be traced, so memory is an estimate"
    if (idle := configured.plan.layout.data_parallel - job.config.train.global_batch_size) > 0:
        yield (
            f"train.global_batch_size={job.config.train.global_batch_size} leaves {idle} of "
            f"{configured.plan.layout.data_parallel} data-parallel ranks without an example"
        )
    if job.config.recipe.endswith(".py"):
        yield f"{job.config.recipe} is not run: the step is that of supervised fine-tuning"
    if job.lengths.work.image_share:
        yield "the vision encoder's activations are a rough estimate, not traced"
    if job.teacher:
        yield f"the weights include the teacher's {job.teacher.sizes.parameters:,} parameters"


def _words(keys: Keys) -> list[str]:
    return [f"{key}={_value(value)}" for key, value in keys.items()]


def _value(value: Any) -> str:
    return str(value).lower()


def _gib(size: float) -> float:
    return float(f"{size / GIB:.5g}")


def _size(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB" if size else "0"
