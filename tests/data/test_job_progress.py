"""Downloading and tokenising count as a batch job's progress, once."""

import shutil

import pytest

from ftkit.config.schema import ModelConfig
from ftkit.runtime.hub import model_folder
from tests.data.test_cache import stopped_after
from tests.data.tiny import chat
from tests.support.hub import Hub, as_a_new_process


@pytest.fixture
def progressed(tmp_path, monkeypatch):
    """Whether there has been progress since the last call, as the SLURM script would find."""
    (folder := tmp_path / "job").mkdir()
    monkeypatch.setenv("FTKIT_PROGRESS_DIR", str(folder))

    def ask():
        found = (folder / "new").exists()
        (folder / "new").unlink(missing_ok=True)
        return found

    return ask


def test_a_download_is_progress(progressed, tmp_path):
    with Hub() as hub, hub.in_this_process(tmp_path / "home"):
        hub.push("owner/model", {"config.json": b"{}", "model.safetensors": b"1"})
        for expected in (True, False):
            as_a_new_process()
            model_folder(ModelConfig("owner/model"), weights=True)
            assert progressed() == expected


def test_tokenising_is_progress_unless_it_repeats_lost_work(progressed, pipeline):
    path = pipeline.write([chat("q", "a")])
    for expected in (True, False):
        pipeline.prepare(path=path)
        assert progressed() == expected
        shutil.rmtree(pipeline.folder / "cache")


def test_tokenising_that_was_stopped_half_way_is_progress(progressed, pipeline, monkeypatch):
    stopped_after(3, pipeline, monkeypatch, pipeline.write([chat("q", str(number)) for number in range(20)]))
    assert progressed()
