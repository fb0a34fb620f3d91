import pytest

from ftkit.data.summary import report
from tests.data.tiny import Pipeline


@pytest.fixture
def pipeline(tmp_path, monkeypatch):
    monkeypatch.setenv("FTKIT_CACHE", str(tmp_path / "cache"))
    return Pipeline(tmp_path)


@pytest.fixture
def told(capsys):
    """What the summary says about some prepared data."""

    def tell(data):
        capsys.readouterr()
        report(data)
        return capsys.readouterr().err

    return tell
