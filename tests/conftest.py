import gc
import os

import pytest
import torch
from hypothesis import settings

from ftkit.errors import UserError
from tests.support.cases import Cases
from tests.support.ranks import Ranks

os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or `datasets` would report each load to a server
gc.set_threshold(100_000)  # each full collection walks through all of torch
settings.register_profile("ftkit", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("ftkit")


def pytest_addoption(parser):
    parser.addoption("--sharded", action="store_true", help="train with parallel.keep_gathered=false by default")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except UserError as error:
        if torch.__version__ < "2.13" and "needs torch 2.13" in str(error):
            pytest.skip(str(error))
        raise


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["FTKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)  # tiny models gain nothing from more, and ranks need the cores


@pytest.fixture(scope="session")
def ranks(_own_cache):
    with Ranks() as pools:
        yield pools


@pytest.fixture(scope="session")
def cases(tmp_path_factory, ranks, pytestconfig):
    return Cases(tmp_path_factory.mktemp("cases"), ranks, pytestconfig.getoption("sharded"))
