"""Prints what SGLang makes of each JSON list of server arguments, and of the first one's model folder."""

import json
import sys

import cpu_sglang  # noqa: F401
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.entrypoints.openai.chat_encoding import resolve_chat_encoding_spec
from sglang.srt.server_args import prepare_server_args

from dsa_plugin import DSAConfig

try:
    from sglang.srt.hf_transformers import get_tokenizer
except ModuleNotFoundError:  # Before 1.0.
    from sglang.srt.utils.hf_transformers import get_tokenizer

SETTINGS = ("host", "skip_tokenizer_init", "speculative_num_steps", "kv_cache_dtype", "context_length")

for arguments in map(json.loads, sys.argv[1:]):
    parsed = prepare_server_args([*arguments, "--device", "cuda"])
    parsed.resolve_once()
    resolved, config = parsed.resolved_dict(), ModelConfig.from_server_args(parsed).hf_config
    tokenizer = get_tokenizer(resolved["tokenizer_path"])
    question = [{"role": "system", "content": "Be brief. 🙂"}, {"role": "user", "content": "def naïve():\n\tpass"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
    reply = list(range(2, config.vocab_size))
    history = [*question, {"role": "assistant", "content": tokenizer.decode(reply)}]
    report = {name: resolved[name] for name in SETTINGS} | {
        "plugin": DSAConfig.from_env().enabled,
        "layers": config.num_hidden_layers,
        "own chat encoding": resolve_chat_encoding_spec(hf_config=config, tokenizer=tokenizer),
        "tokens": [len(tokenizer), config.vocab_size],
        "prompt tokens": len(prompt),
        "history keeps its ids": tokenizer.apply_chat_template(history, return_dict=False) == prompt + reply,
    }
    print(json.dumps(report))
