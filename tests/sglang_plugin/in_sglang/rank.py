"""One scheduler rank on the CPU: SGLang's real arguments, pools, backends and indexer, without the model's weights."""

import os
import pkgutil
from unittest import mock

import torch
from sglang.srt import runtime_context, server_args
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from sglang.srt.mem_cache.kv_cache_configurator import calculate_mla_kv_cache_dim
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, ReqToTokenPool
from sglang.srt.plugins.hook_registry import HookRegistry, _propagate_patch
from sglang.srt.speculative.draft_utils import DraftBackendFactory

from dsa_sglang import compat, index_formats
from dsa_sglang.flags import read_config
from e2e.server import mtp_flags
from e2e.stand_in import DEEPSEEK_V32

PAGE = 64
CONTEXT = 512
REQUESTS = 8
TOP_K = 128
FP8 = "--kv-cache-dtype fp8_e4m3"
MXFP4 = "--dsa-plugin-index-format mxfp4"
SPLIT8 = "--dsa-plugin-index-format split8"
VERSION = os.environ["SGLANG_VERSION_UNDER_TEST"]
INDEX_FORMAT_FLAGS = [""] if VERSION == "0.5.23" else ["", MXFP4, SPLIT8]


def mtp(steps):
    return " ".join(mtp_flags(steps))


def stock_class(ours):
    return type(ours).__base__


def parse(folder, flags="", model=DEEPSEEK_V32, **checkpoint):
    model.write_config(folder, **{"index_topk": TOP_K} | checkpoint)
    return server_args.prepare_server_args(f"--model-path {folder} --device cuda --skip-tokenizer-init {flags}".split())


def _remove_format_hooks():
    """They last as long as a scheduler's process, and each rank stands for a new one."""
    index_formats.install.cache_clear()
    for name in HookRegistry._patched & {compat.INDEXER_CLASS, compat.ATTACH_STORAGE}:
        owner, _, attribute = name.rpartition(".")
        hooked = pkgutil.resolve_name(name)
        setattr(pkgutil.resolve_name(owner), attribute, hooked.__wrapped__)
        _propagate_patch(hooked, hooked.__wrapped__, None)
        HookRegistry._patched.remove(name)
        del HookRegistry._hooks[name]


def publish(arguments):
    _remove_format_hooks()
    ranks = runtime_context.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)


class Rank:
    """Stands for the `ModelRunner`."""

    device = "cpu"
    is_draft_worker = False
    hisparse_coordinator = runner_ids = draft_attention_backend = None
    max_running_requests = REQUESTS

    def __init__(self, folder, flags="", model=DEEPSEEK_V32, resolved=None, **checkpoint):
        """`resolved` sets arguments that, on a command line, would need several GPUs or another model."""
        self.server_args = parse(folder, flags, model, **checkpoint)
        if resolved:
            self.server_args.resolve_once()
            declare_resolution(self.server_args, "test", **resolved)
        publish(self.server_args)
        self.model_config = ModelConfig.from_server_args(self.server_args)
        self.dtype = self.model_config.dtype
        self.page_size = runtime_context.get_schedule().page_size
        arguments = self.server_args.resolved_dict()
        self.kv_cache_dtype = torch.float8_e4m3fn if arguments["kv_cache_dtype"] == "fp8_e4m3" else self.dtype
        self.index_format = read_config().index_format
        self.req_to_token_pool = ReqToTokenPool(REQUESTS, CONTEXT, "cpu", False)
        self.token_to_kv_pool = self._new_pool()
        self.model = torch.nn.ModuleDict({"self_attn": torch.nn.ModuleDict({"indexer": self._new_indexer()})})

    @property
    def indexer(self):
        return self.model.self_attn.indexer

    def _new_pool(self):
        fp4 = self.server_args.resolved_dict().get("enable_fp4_indexer")
        return DSATokenToKVPool(
            size=(REQUESTS + 1) * CONTEXT,
            page_size=PAGE,
            kv_lora_rank=512,
            qk_rope_head_dim=64,
            index_head_dim=128,
            dtype=self.kv_cache_dtype,
            kv_cache_dim=calculate_mla_kv_cache_dim(model_config=self.model_config, kv_cache_dtype=self.kv_cache_dtype),
            layer_num=1,
            device="cpu",
            enable_memory_saver=False,
            **({"use_fp4_indexer": True} if fp4 else {}),
        )

    def target_backend(self):
        return ATTENTION_BACKENDS["dsa"](self)

    def draft_backends(self):
        """The draft steps' backend and the draft-extend backend, built as the speculative worker builds them."""
        steps = runtime_context.get_spec().speculative_num_steps
        factory = DraftBackendFactory(self, 1, steps)
        return factory.create_decode_backend(), factory.create_draft_extend_backend()

    def _new_indexer(self):
        module = pkgutil.resolve_name("sglang.srt.layers.attention.dsa.dsa_indexer")
        # SGLang's factory for these needs a GPU.
        neox = not getattr(self.model_config.hf_config, "indexer_rope_interleave", False)
        with mock.patch("sglang.srt.layers.rotary_embedding.base._is_cpu", True):
            rope = RotaryEmbedding(64, 64, CONTEXT, 10000, neox, torch.float32)
        # From 1.0 on, the model asks a function for the class.
        choose_class = getattr(pkgutil.resolve_name("sglang.srt.models.deepseek_v2"), "dsa_indexer_cls", None)
        with mock.patch.object(module, "get_rope_wrapper", return_value=rope):
            return (choose_class() if choose_class else module.Indexer)(
                hidden_size=16,
                index_n_heads=self.model_config.hf_config.index_n_heads,
                index_head_dim=128,
                rope_head_dim=64,
                index_topk=TOP_K,
                q_lora_rank=16,
                max_position_embeddings=CONTEXT,
                rope_theta=1e4,
                layer_id=0,
                scale_fmt="ue8m0",
                config=self.model_config.hf_config,
            )
