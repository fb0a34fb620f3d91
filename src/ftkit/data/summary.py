"""The data summary that a run starts with."""

import numpy as np

from ftkit.data import remarks
from ftkit.data.prepare import Data
from ftkit.data.selection import Selection
from ftkit.data.sources.source import Source
from ftkit.data.store import Store
from ftkit.runtime import log


def report(data: Data, title: str = "Training") -> None:
    """Log each data set's rows and remarks, and then the sizes of the training and the validation examples."""
    if not log.is_rank_zero():
        return
    for number, (source, store) in enumerate(data.summary.sets):
        _report_set(source, store, data, number, title == "Training")
    for warning in data.summary.warnings:
        log.warn(f"{warning}.")
    # A mix's repeats are meant, so duplicates are counted among the stored examples.
    digests = np.concatenate([store.records["digest"][_distinct(indices)] for store, indices in data.train.picks])
    distinct = _distinct(digests)
    log.info(f"{title}: {_describe(data.train)}; {_counted(len(digests) - len(distinct), 'duplicate')}")
    if data.summary.labels:
        log.info(f"Labels: {data.summary.labels}")
    if data.validation is not None:
        _report_validation(data.validation, data.summary.also_trained, data.summary.overlap_counts)
    for own in data.validation_sets:
        log.info(f"  eval_loss/{own.label}: {_counted(len(own.indices), 'example')}, {own.weight:.0%} of eval_loss")


def _report_validation(validation: Selection, also_trained: Selection | None, counted: bool) -> None:
    """Log the validation set's size, and warn of examples that the training set has too."""
    repeated = len(also_trained or ())
    log.info(f"Validation: {_describe(validation)}; {repeated * counted:,} also in the training set")
    if also_trained:
        effect = "which flatters its loss" if counted else "which are left out of its loss"
        log.warn(
            f"The validation data overlaps the training set in {_counted(repeated, 'example')}, {effect} "
            f"(first: {also_trained.origin(0)})."
        )


def _report_set(source: Source, store: Store, data: Data, number: int, training: bool) -> None:
    """Log the data set at `number` in the summary: its format, its share of a mix, and its remarks."""
    manifest, share, picks = store.manifest, "", data.train.picks
    if len(picks) > 1 and number < len(picks):
        indices = picks[number][1]
        available = data.summary.available[number] if data.summary.available else len(_distinct(indices))
        use = f"each example {len(indices) / available:.3g} times"
        use = f"sampled down to {len(indices):,} of {available:,} examples" if len(indices) < available else use
        share = f"; {len(indices) / len(data.train):.0%} of an epoch, {use}"
    split = f" {source.split}" if source.split else ""
    files = f" in {len(manifest.files):,} files" if len(set(manifest.files)) > 1 else ""
    layouts = " and ".join(manifest.layouts)
    title = "Data" if number < len(data.train.picks) else "Validation data"
    log.info(f"{title}: {source.path}{split}: {_counted(manifest.rows, 'row')}{files} of {layouts}{share}")
    if training and manifest.has_pairs and data.train_rejected is None:
        log.info("  These are preference pairs. Supervised training takes the chosen answers, and not the rejected.")
    for note in manifest.notes:
        log.warn(f"{note}.")
    for remark, (count, first) in manifest.tally.entries.items():
        what = remark.format(limit=f"dataset.max_seq_len={source.max_seq_len}", window=source.window)
        line = f"{_counted(count, 'row')} {what} (first: {first}). {remarks.ADVICE.get(remark, '')}".rstrip()
        if remark in remarks.EXPECTED:
            log.info(f"  {line}")
        else:
            log.warn(line)


def _describe(examples: Selection) -> str:
    """Return the number of examples and tokens, and the percentiles of their lengths."""
    tokens, supervised = int(examples.lengths.sum()), int(examples.column("supervised").sum(dtype=np.int64))
    median, p90, p99, longest = np.percentile(examples.lengths, [50, 90, 99, 100], method="inverted_cdf")
    images = f"{_counted(count, 'image')}, " if (count := int(examples.column("images").sum())) else ""
    share = f"{supervised / tokens:.0%} supervised" if supervised else "all in prompts"
    share = "" if examples[0].target is not None else f", {share}"
    return (
        f"{_counted(len(examples), 'example')}, {images}{tokens:,} tokens{share}; "
        f"length median {median:,}, p90 {p90:,}, p99 {p99:,}, max {longest:,}"
    )


def _distinct(values: np.ndarray) -> np.ndarray:
    """Return the distinct values, sorted. On a million this is many times faster than `np.unique`."""
    ordered = np.sort(values)
    return ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
