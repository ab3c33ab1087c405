"""Flags, their way to the schedulers, and when the plugin replaces SGLang's classes."""

import argparse
import dataclasses
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import sglang.version
from rank import parse, publish
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.server_args import ServerArgs

import dsa_sglang
from dsa_plugin import DSAConfig
from dsa_sglang import compat

BACKEND = "sglang.srt.layers.attention.dsa_backend.DeepseekSparseAttnBackend"
INDEXER = "sglang.srt.layers.attention.dsa.dsa_indexer.Indexer"


def test_this_is_the_version_under_test(sglang_version):
    assert sglang.version.__version__ == sglang_version


def test_every_field_has_a_flag():
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    (group,) = [group for group in parser._action_groups if group.title == "dsa-plugin"]
    assert [action.help for action in group._group_actions] == [
        field.metadata["help"] for field in dataclasses.fields(DSAConfig)
    ]


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("", {}),
        ("--no-dsa-plugin", {"enabled": False}),
        ("--dsa-plugin-shard-indexer-rows", {"shard_indexer_rows": True}),
        ("--dsa-plugin-shadow", {"shadow": True}),
        ("--dsa-plugin-logits-backend deep_gemm", {"logits_backend": "deep_gemm"}),
        ("--dsa-plugin-topk-backend torch", {"topk_backend": "torch"}),
        ("--dsa-plugin-attention-backend cute_dsl", {"attention_backend": "cute_dsl"}),
        ("--use-cute-dsl-indexer-logits", {"use_cute_dsl_indexer_logits": True, "logits_backend": "cute_dsl"}),
        ("--no-use-cute-dsl-indexer-logits", {"use_cute_dsl_indexer_logits": False, "logits_backend": "deep_gemm"}),
        ("--dsa-plugin-max-native-next-n 2 --no-dsa-plugin-use-pdl", {"max_native_next_n": 2, "use_pdl": False}),
    ],
)
def test_flags_set_the_variables(tmp_path, flags, settings):
    parse(tmp_path, flags)
    assert DSAConfig.from_env() == DSAConfig(**settings)


def test_a_flag_overrides_only_its_own_variable(tmp_path):
    os.environ.update(DSA_PLUGIN_USE_CUTE_DSL_INDEXER_LOGITS="1", DSA_PLUGIN_TOPK_BACKEND="torch")
    parse(tmp_path, "--no-use-cute-dsl-indexer-logits")
    assert DSAConfig.from_env() == DSAConfig(use_cute_dsl_indexer_logits=False, topk_backend="torch")


def test_an_unknown_value_names_the_choices(tmp_path, capsys):
    with pytest.raises(SystemExit):
        parse(tmp_path, "--dsa-plugin-topk-backend fastest")
    assert "cute_dsl" in capsys.readouterr().err.splitlines()[-1]


def test_conflicting_flags_stop_the_launch(tmp_path):
    with pytest.raises(SystemExit, match="conflicts with logits_backend=torch"):
        parse(tmp_path, "--use-cute-dsl-indexer-logits --dsa-plugin-logits-backend torch")


def test_a_bad_variable_stops_the_launch():
    os.environ["DSA_PLUGIN_LOGITS_BACKEND"] = "fastest"
    with pytest.raises(SystemExit, match="expected one of auto, cute_dsl"):
        dsa_sglang.register()


def test_a_fresh_scheduler_gets_the_flags_and_replaces_the_classes_only_for_dsa(tmp_path):
    parse(tmp_path, "--use-cute-dsl-indexer-logits")
    script = Path(__file__).with_name("fresh_scheduler.py")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.run([sys.executable, script, tmp_path], env=environment, stdout=subprocess.PIPE, check=True)
    assert json.loads(output.stdout.splitlines()[-1]) == {
        "logits backend": "cute_dsl",
        "imported for another backend": [],
        "imported by the launcher": [],
        "disabled": ["DeepseekSparseAttnBackend", "Indexer"],
        "launcher": ["DeepseekSparseAttnBackend", "Indexer"],
        "scheduler": ["PluginBackend", "PluginIndexer"],
    }


@pytest.mark.parametrize(
    ("flags", "reason"),
    [("--attention-backend triton", "the attention backend is not dsa"), ("--use-ray", "Ray actors load no plugins")],
)
def test_a_request_that_cannot_reach_a_dsa_backend_stops_the_launch(tmp_path, flags, reason):
    publish(parse(tmp_path, flags))
    with pytest.raises(SystemExit, match=f"cannot serve logits_backend=cute_dsl: .*{reason}"):
        publish(parse(tmp_path, f"{flags} --use-cute-dsl-indexer-logits"))


@pytest.mark.parametrize(
    ("version", "supported"),
    [
        ("1.0.0", True),
        ("1.0.12.post1", True),
        ("0.5.23", True),
        ("0.5.17", False),
        ("0.5.230", False),
        ("1.1.0", False),
    ],
)
def test_versions(start_up_lines, version, supported):
    with mock.patch("sglang.version.__version__", version), mock.patch.object(HookRegistry, "register") as register:
        dsa_sglang.register()
    assert register.called == supported
    warning = f"dsa-plugin: every stage is stock (SGLang {version} is not supported (1.0.x and 0.5.23 are))"
    assert start_up_lines() == ([] if supported else [warning])


@pytest.fixture
def stock_classes(start):
    """SGLang's classes, back in place for one test."""
    start()
    backend, indexer = (pkgutil.resolve_name(name).__base__ for name in (BACKEND, INDEXER))
    with mock.patch(BACKEND, backend), mock.patch(INDEXER, indexer):
        yield backend, indexer


def test_a_changed_seam_leaves_sglang_untouched(tmp_path, start_up_lines, monkeypatch, stock_classes):
    backend, indexer = stock_classes
    monkeypatch.setattr(indexer, "_get_topk_paged", lambda self, forward_batch, layer_id, q, weights, metadata, x: None)
    monkeypatch.delattr(backend, "_refresh_topk_v2_plan")
    publish(parse(tmp_path))
    reason = "this SGLang has changed _refresh_topk_v2_plan, _get_topk_paged"
    assert start_up_lines() == [f"dsa-plugin: every stage is stock ({reason})"]
    assert pkgutil.resolve_name(BACKEND) is backend
    with pytest.raises(SystemExit, match=reason):
        publish(parse(tmp_path, "--use-cute-dsl-indexer-logits"))


def test_another_plugins_class_is_left_in_place(stock_classes):
    with mock.patch(BACKEND, type("Theirs", (), {})) as theirs:
        assert compat.replace_stock_classes() == "another plugin replaces SGLang's DSA classes"
        assert pkgutil.resolve_name(BACKEND) is theirs


def test_a_replacement_that_fails_stops_the_server(stock_classes):
    with mock.patch.object(HookRegistry, "register"), pytest.raises(SystemExit, match="did not replace"):
        compat.replace_stock_classes()
