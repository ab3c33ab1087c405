import logging
import os
from unittest import mock

import cpu_sglang  # noqa: F401
import pytest
from rank import Rank

from dsa_sglang import takeover


@pytest.fixture(autouse=True)
def _fresh_process_state():
    takeover._log_once.cache_clear()
    with mock.patch.dict(os.environ), mock.patch("logging.basicConfig"):
        yield


@pytest.fixture
def start(tmp_path):
    return lambda *args, **kwargs: Rank(tmp_path, *args, **kwargs)


@pytest.fixture
def start_up_lines(caplog):
    caplog.set_level(logging.INFO, logger="dsa_plugin")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "dsa_plugin"]


@pytest.fixture
def sglang_version():
    return os.environ["SGLANG_VERSION_UNDER_TEST"]
