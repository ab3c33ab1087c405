import logging
import os
import pkgutil
from unittest import mock

import cpu_sglang  # noqa: F401
import pytest
import torch
from rank import Rank

import dsa_plugin
from dsa_plugin import plan, self_check
from dsa_plugin.logits import schedule
from dsa_sglang import takeover


@pytest.fixture(autouse=True)
def _fresh_process_state():
    takeover._log_once.cache_clear()
    with mock.patch.dict(os.environ), mock.patch.dict(schedule.BACKENDS), mock.patch("logging.basicConfig"):
        yield


@pytest.fixture
def start(tmp_path):
    return lambda *args, **kwargs: Rank(tmp_path, *args, **kwargs)


@pytest.fixture
def start_up_lines(caplog):
    caplog.set_level(logging.INFO, logger="dsa_plugin")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "dsa_plugin"]


@pytest.fixture
def calls():
    """Spies on the library's calls, which still run."""
    spies = mock.Mock()
    names = "paged_mqa_schedule", "select_tokens", "sparse_mla"
    for name in names:
        getattr(spies, name).side_effect = getattr(dsa_plugin, name)
    with mock.patch.multiple(dsa_plugin, **{name: getattr(spies, name) for name in names}):
        yield spies


@pytest.fixture
def sglang_version():
    return os.environ["SGLANG_VERSION_UNDER_TEST"]


@pytest.fixture
def pose_as(monkeypatch):
    def pose(capability):
        properties = mock.Mock(major=capability[0], minor=capability[1], multi_processor_count=100)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: properties)

    return pose


@pytest.fixture
def decide_for_gpu():
    """Builds a backend that decides as it would on the GPU, and launches nothing. `failing` maps stages to backends."""

    def build(rank, **failing):
        decide = pkgutil.resolve_name("dsa_sglang.startup.decide")

        def on_gpu(*arguments):
            with mock.patch.object(rank, "device", "cuda"):
                return decide(*arguments)

        def fault_of(stage, chosen, _device):
            return "failed" if chosen.backends[stage] in failing.get(stage.replace("-", ""), ()) else None

        with (
            mock.patch("dsa_sglang.backend.decide", on_gpu),
            mock.patch("dsa_sglang.prologue.install"),
            mock.patch.object(plan, "load_all"),
            mock.patch.object(self_check, "fault_of", fault_of),
        ):
            return rank.target_backend()

    return build
