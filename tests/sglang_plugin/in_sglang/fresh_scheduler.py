"""Starts as a spawned scheduler does, from its parent's environment, and prints what the plugin does at each point."""

import json
import os
import sys

import cpu_sglang  # noqa: F401
from sglang.srt import runtime_context
from sglang.srt.server_args import ServerArgs

from dsa_plugin import DSAConfig

MODULES = "sglang.srt.layers.attention.dsa_backend", "dsa_sglang.backend", "dsa_sglang.indexer", "dsa_sglang.gpu"


def classes_after_publishing(role):
    publish(role)
    from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
    from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend

    return [DeepseekSparseAttnBackend.__name__, Indexer.__name__]


def publish(role, **arguments):
    runtime_context.publish(ServerArgs(model_path=sys.argv[1], device="cuda", **arguments), role=role)


report = {"logits backend": DSAConfig.from_env().logits_backend}
os.environ.update(DSAConfig().to_env())
publish("scheduler", attention_backend="triton")
report["imported for another backend"] = [name for name in MODULES if name in sys.modules]
publish("tokenizer")
report["imported by the launcher"] = [name for name in MODULES if name in sys.modules]
os.environ["DSA_PLUGIN_ENABLED"] = "false"
report["disabled"] = classes_after_publishing("scheduler")
os.environ["DSA_PLUGIN_ENABLED"] = "true"
report["launcher"] = classes_after_publishing("tokenizer")
report["scheduler"] = classes_after_publishing("scheduler")
print(json.dumps(report))
