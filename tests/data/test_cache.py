"""The cache is used when it is right and only then, by any number of processes."""

import gc
import multiprocessing
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from ftkit.cli import cache as cache_command
from ftkit.data import cache
from ftkit.data.encoding import tokenise, workers
from ftkit.data.encoding.encode import Encoder
from ftkit.data.images.files import look_at
from ftkit.data.store import StoreWriter
from ftkit.errors import UserError
from tests.data.tiny import CHATML, byte_tokenizer, chat, turn

ROWS = [chat("q", str(number)) for number in range(40)]
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def encoded_by(pipeline, monkeypatch):
    """The id of the process that encoded each task so far."""
    log, encode = pipeline.folder / "tasks", Encoder.encode
    log.touch()

    def logged(self, task):
        with log.open("a") as file:
            file.write(f"{os.getpid()}\n")
        return encode(self, task)

    monkeypatch.setattr(Encoder, "encode", logged)
    return lambda: [int(line) for line in log.read_text().split()]


@pytest.fixture
def pooled(monkeypatch):
    monkeypatch.setattr(tokenise, "TASK_ROWS", 2)
    monkeypatch.setattr(workers, "_worker_count", lambda: 2)


def test_second_start_encodes_nothing_and_says_the_same(pipeline, encoded_by, told):
    first, second = (pipeline.prepare([*ROWS, {"messages": 1}], on_error="skip", seed=seed) for seed in (0, 1))
    assert encoded_by() == [os.getpid()]
    assert (first.train.fingerprint, told(first)) == (second.train.fingerprint, told(second))


def test_edit_that_keeps_size_and_time_is_seen(pipeline):
    path = pipeline.write([chat("q", "a")])
    pipeline.prepare(path=path)
    before = os.stat(path)
    pipeline.write([chat("q", "b")])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert pipeline.shown(path=path) == [turn("q", "b")]


def test_fingerprint_follows_the_tokens_and_nothing_else(pipeline):
    rows = [chat("q", "abc", "r", "b"), chat("q", "a")]
    first = pipeline.prepare(rows).train.fingerprint
    assert pipeline.prepare(rows, "moved.jsonl", max_seq_len=999).train.fingerprint == first
    changes = [
        {"train_on": "last"},
        {"max_seq_len": 30},
        {"system_prompt": "s"},
        {"split_turns": True},
        {"split": "[:1]"},
    ]
    others = [pipeline.prepare(rows, **keys).train.fingerprint for keys in changes]
    others.append(pipeline.prepare(rows[::-1]).train.fingerprint)
    pipeline.tokenizer.add_tokens(["abc"])
    others.append(pipeline.prepare(rows, added_tokens=["abc"]).train.fingerprint)
    pipeline.tokenizer = byte_tokenizer("." + CHATML)
    others.append(pipeline.prepare(rows).train.fingerprint)
    assert len({first, *others}) == 9


def test_file_that_changes_while_it_is_read_is_not_cached(pipeline, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tokenise.TokenisingProgress, "update", lambda *_: pipeline.write(ROWS[:1]))
        with pytest.raises(UserError, match="changed while it was read"):
            pipeline.prepare(ROWS)
    assert not list((pipeline.folder / "cache").rglob("manifest.json"))


def test_damaged_cache_is_built_again(pipeline):
    expected = pipeline.shown(ROWS)
    next((pipeline.folder / "cache").rglob("ids")).write_bytes(b"")
    assert pipeline.shown(ROWS) == expected


def test_cache_folder_that_cannot_be_written(pipeline, monkeypatch):
    monkeypatch.setenv("FTKIT_CACHE", pipeline.write("", "a-file"))
    with pytest.raises(UserError, match="FTKIT_CACHE chooses another"):
        pipeline.prepare(ROWS)


def test_workers_keep_the_order_and_name_the_first_bad_row(pipeline, pooled, encoded_by):
    assert pipeline.shown(ROWS) == [turn("q", number) for number in range(40)]
    assert set(encoded_by()) - {os.getpid()}
    with pytest.raises(UserError, match=r"data.jsonl:41: "):
        pipeline.prepare([*ROWS, {"messages": 1}, *ROWS[:4], {"messages": 2}])


@pytest.mark.full
def test_spawned_workers_as_on_macos(pipeline, pooled, monkeypatch):
    monkeypatch.setattr(workers, "_START_METHOD", "spawn")
    assert pipeline.shown(ROWS) == [turn("q", number) for number in range(40)]


@pytest.mark.parametrize("last_row", [ROWS[0], {"messages": 1}], ids=["good", "bad"])
def test_ranks_share_one_result_or_one_error(pipeline, encoded_by, last_row):
    path, outcomes, start = pipeline.write([*ROWS, last_row]), FORK.SimpleQueue(), FORK.Barrier(3)

    def rank():
        start.wait()
        try:
            outcomes.put(pipeline.prepare(path=path).train.fingerprint)
        except Exception as error:
            outcomes.put(f"{type(error).__name__}: {error}")

    ranks = [FORK.Process(target=rank) for _ in range(3)]
    for process in ranks:
        process.start()
    (outcome,) = {outcomes.get() for _ in ranks}
    for process in ranks:
        process.join()
    if last_row == ROWS[0]:
        assert (outcome, len(encoded_by())) == (pipeline.prepare(path=path).train.fingerprint, 1)
    else:
        assert outcome.startswith(f"UserError: {path}:41: ")


def test_killed_builder_leaves_no_lock_no_workers_and_no_stale_cache(pipeline, pooled, encoded_by):
    path = pipeline.write(ROWS)

    def die_halfway():
        write, blocks = StoreWriter.write, iter(range(99))
        StoreWriter.write = lambda *args: write(*args) if next(blocks) < 5 else os.kill(os.getpid(), signal.SIGKILL)
        pipeline.prepare(path=path)

    builder = FORK.Process(target=die_halfway)
    builder.start()
    builder.join()
    orphans = set(encoded_by()) - {builder.pid}
    assert builder.exitcode == -signal.SIGKILL and orphans
    assert list(Path(pipeline.folder, "cache").rglob("*.partial"))
    assert len(pipeline.prepare(path=path).train) == 40
    deadline = time.monotonic() + 20
    while any(map(is_running, orphans)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def stopped_after(tasks, pipeline, monkeypatch, path):
    write, left = StoreWriter.write, iter(range(tasks, -1, -1))

    def interrupted(writer, block):
        write(writer, block)  # as a signal may, it leaves more in the files than the saved progress has
        if not next(left):
            raise KeyboardInterrupt

    monkeypatch.setattr(tokenise, "TASK_ROWS", 2)
    monkeypatch.setattr(tokenise, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(workers, "_worker_count", lambda: 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StoreWriter, "write", interrupted)
        pipeline.prepare(path=path, on_error="skip")


@pytest.mark.parametrize("damaged", [False, True])
def test_tokenising_goes_on_where_it_was_stopped(pipeline, encoded_by, monkeypatch, told, damaged):
    path = pipeline.write([{"messages": 1}, *ROWS[1:]])
    stopped_after(17, pipeline, monkeypatch, path)
    if damaged:
        next((pipeline.folder / "cache").rglob("ids")).write_bytes(b"7" * 9999)
    before = len(encoded_by())
    resumed = pipeline.prepare(path=path, on_error="skip")
    assert len(encoded_by()) - before == (20 if damaged else 3)
    monkeypatch.setenv("FTKIT_CACHE", str(pipeline.folder / "other"))
    unbroken = pipeline.prepare(path=path, on_error="skip")
    assert (pipeline.show(resumed.train), told(resumed)) == (pipeline.show(unbroken.train), told(unbroken))


def test_a_log_gets_the_time_that_is_left(monkeypatch, capsys):
    monkeypatch.setattr(time, "monotonic", iter([0, 1, 21]).__next__)
    progress = tokenise.TokenisingProgress()
    progress.update(500, 0.5)
    progress.update(600, 0.6)
    monkeypatch.undo()
    assert capsys.readouterr().err == "Tokenising: 600 rows, 60%, about 0:01:20 left\n"


def test_a_warm_start_reads_only_the_files_that_have_changed(pipeline, monkeypatch):
    files, hashed, file_digest = [pipeline.write(ROWS, f"set/{name}.jsonl") for name in "ab"], [], cache.file_digest
    monkeypatch.setattr(cache, "_is_settled", lambda _: True)
    monkeypatch.setattr(cache, "file_digest", lambda path: hashed.append(path.name) or file_digest(path))
    pipeline.prepare(path=str(pipeline.folder / "set"))
    hashed.clear()
    os.chmod(files[1], 0o600)
    for _ in range(3):
        pipeline.prepare(path=str(pipeline.folder / "set"))
    assert hashed == ["b.jsonl"]


def test_an_image_whose_mode_has_changed_is_read_once(pipeline, monkeypatch):
    paths, looked = [pipeline.write(name, f"{name}.png") for name in "abc"], []
    seen = [look_at(path)[0] for path in paths]
    monkeypatch.setattr(cache, "_is_settled", lambda _: True)
    monkeypatch.setattr(cache, "look_at", lambda path: looked.append(path) or look_at(path))
    for path in paths[:2]:
        os.utime(path, (0, 0))
        assert cache.images_are_unchanged(seen, "key") and cache.images_are_unchanged(seen, "key")
    assert looked == paths[:2]
    pipeline.write("other", "a.png")
    assert not cache.images_are_unchanged(seen, "key")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("name", ["ids", "labels", "records", "manifest.json", "checksums.json"])
def test_bytes_that_change_inside_an_entry_are_found(pipeline, encoded_by, name):
    expected = pipeline.shown(ROWS)
    with next((pipeline.folder / "cache").rglob(name)).open("r+b") as file:
        file.seek(16)
        file.write(b"77")
    assert pipeline.shown(ROWS) == expected and len(encoded_by()) == 2


def test_only_the_owner_can_read_the_cache(pipeline):
    (old := pipeline.folder / "cache" / "data" / ("0" * 32)).mkdir(parents=True)
    old.chmod(0o755)
    pipeline.prepare(ROWS)
    assert {oct(each.stat().st_mode & 0o077) for each in old.parent.rglob("*")} == {"0o0"}


def _cached_sources():
    gc.collect()
    return [Path(entry.sources[0]).stem for entry in cache.entries()]


def test_the_least_recently_used_entries_go_and_one_in_use_stays(pipeline, monkeypatch):
    for name in ("a", "b", "a"):
        pipeline.prepare(ROWS, f"{name}.jsonl")
    assert _cached_sources() == ["b", "a"]
    monkeypatch.setenv("FTKIT_CACHE_GIB", str(2.5 * cache.entries()[0].size / 2**30))
    in_use = pipeline.prepare(ROWS, "c.jsonl")
    assert _cached_sources() == ["a", "c"]
    monkeypatch.setenv("FTKIT_CACHE_GIB", "0")
    pipeline.prepare(ROWS, "d.jsonl")
    assert _cached_sources() == ["c", "d"] and len(in_use.train) == 40
    monkeypatch.setenv("FTKIT_CACHE_GIB", "5GB")
    with pytest.raises(UserError, match="FTKIT_CACHE_GIB=5GB"):
        pipeline.prepare(ROWS)


def test_the_command_lists_and_clears_entries_and_nothing_else(pipeline, capsys):
    pipeline.prepare(ROWS, "mine.jsonl")
    (other := pipeline.folder / "cache" / "data" / "train.jsonl").write_text("kept")
    cache_command.main([])
    assert "mine.jsonl" in capsys.readouterr().out and _cached_sources() == ["mine"]
    cache_command.main(["clear"])
    assert not cache.entries() and other.read_text() == "kept"
