"""Loads each FP8 checkpoint into SGLang's target and MTP models, on a CPU. Fails if the two do not match."""

import sys
from unittest import mock

import cpu_sglang  # noqa: F401
import torch
from rank import publish
from safetensors.torch import load_file
from sglang.srt import distributed, server_args
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.model_loader.utils import get_model_architecture

folders = sys.argv[1:]
all_arguments = [
    server_args.prepare_server_args(f"--model-path {folder} --device cuda --skip-tokenizer-init".split())
    for folder in folders
]
publish(all_arguments[0])
distributed.init_distributed_environment(1, 0, f"file://{folders[0]}/rendezvous", 0, "gloo")
distributed.initialize_model_parallel()
torch.set_default_dtype(torch.bfloat16)


def load(arguments, weights, draft):
    config = ModelConfig.from_server_args(arguments, is_draft_model=draft)
    quantization = Fp8Config.from_config(config.hf_config.quantization_config)
    with (  # SGLang's RoPE needs a GPU, and has no weights.
        mock.patch("sglang.srt.layers.attention.dsa.dsa_indexer.get_rope_wrapper"),
        mock.patch("sglang.srt.models.deepseek_v2.get_rope_wrapper"),
    ):
        model = get_model_architecture(config)[0](config.hf_config, quantization)
    optional = (".k_scale", ".v_scale")  # For a KV cache without scales of its own. DeepSeek's checkpoint has none.
    parameters = {name: value for name, value in model.named_parameters() if not name.endswith(optional)}
    for parameter in parameters.values():
        parameter.data.fill_(torch.nan)
    with mock.patch("logging.Logger.warning") as warning:
        model.load_weights(weights.items())
    assert not [call for call in warning.call_args_list if "not found" in str(call)]
    unfilled = {name for name, parameter in parameters.items() if parameter.float().isnan().any()}
    # The draft is given the target's.
    assert unfilled == ({"model.embed_tokens.weight", "lm_head.weight"} if draft else set()), unfilled
    # The loader would cast a matrix of the wrong type without a word.
    for name in parameters.keys() & weights.keys():
        assert parameters[name].dtype == weights[name].dtype or parameters[name].ndim == 1, name
    print("loaded", type(model).__name__)


for folder, arguments in zip(folders, all_arguments, strict=True):
    for draft in (False, True):
        load(arguments, load_file(f"{folder}/model.safetensors"), draft)
