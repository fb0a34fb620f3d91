"""What the user is told about the data before training."""

import numpy as np

from ftkit.data import remarks
from ftkit.data.prepare import Data
from ftkit.data.selection import Selection
from ftkit.data.sources import Source
from ftkit.data.store import Store
from ftkit.runtime import log

_EXPECTED = (remarks.WINDOWED, remarks.BLANK, remarks.FILTERED)


def report(data: Data, title: str = "Training") -> None:
    if not log.is_speaker():
        return
    for number, (source, store) in enumerate(data.summary.sets):
        _report_set(source, store, data, number, title == "Training")
    for warning in data.summary.warnings:
        log.warn(f"{warning}.")
    # A mix's repeats are meant, so duplicates are counted among the stored examples.
    digests = np.concatenate([store.records["digest"][_distinct(indices)] for store, indices in data.train.picks])
    distinct = _distinct(digests)
    log.info(f"{title}: {_describe(data.train)}; {_counted(len(digests) - len(distinct), 'duplicate')}")
    if data.validation is not None:
        held = data.validation.column("digest")
        shared = np.flatnonzero(distinct[np.searchsorted(distinct, held) % len(distinct)] == held)
        log.info(f"Validation: {_describe(data.validation)}; {len(shared):,} also in the training set")
        if len(shared):
            log.warn(
                f"The validation set overlaps the training set in {_counted(len(shared), 'example')}, which flatters "
                f"its loss (first: {data.validation.origin(int(shared[0]))})."
            )


def _report_set(source: Source, store: Store, data: Data, number: int, training: bool) -> None:
    manifest, share = store.manifest, ""
    if len(data.train.picks) > 1 and number < len(data.train.picks):
        indices = data.train.picks[number][1]
        passes = len(indices) / len(_distinct(indices))
        share = f"; {len(indices) / len(data.train):.0%} of an epoch, each example {passes:.3g} times"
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
        what, _, advice = remark.replace("dataset.max_seq_len", f"dataset.max_seq_len={source.max_seq_len}").partition(
            ". "
        )
        line = f"{_counted(count, 'row')} {what} (first: {first}).{f' {advice}.' if advice else ''}"
        if remark in _EXPECTED:
            log.info(f"  {line}")
        else:
            log.warn(line)


def _describe(examples: Selection) -> str:
    tokens, supervised = int(examples.lengths.sum()), int(examples.column("supervised").sum(dtype=np.int64))
    median, p90, p99, longest = np.percentile(examples.lengths, [50, 90, 99, 100], method="inverted_cdf")
    images = f"{_counted(count, 'image')}, " if (count := int(examples.column("images").sum())) else ""
    return (
        f"{_counted(len(examples), 'example')}, {images}{tokens:,} tokens, {supervised / tokens:.0%} supervised; "
        f"length median {median:,}, p90 {p90:,}, p99 {p99:,}, max {longest:,}"
    )


def _distinct(values: np.ndarray) -> np.ndarray:
    """Sorted. On a million values this is many times faster than `np.unique`, which hashes them."""
    ordered = np.sort(values)
    return ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
