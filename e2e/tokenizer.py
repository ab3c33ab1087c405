"""A tokenizer and a chat template for the stand-ins: every three characters of any text make one token.

Pieces of one length cannot merge, so a reply that comes back as history has the ids that the prefix cache holds.
"""

import itertools
import json
import math
import random
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

_LETTERS = "etaoinsrhldcump"
_OTHER = "_"  # Stands for every other character. Sixteen symbols in three places fill the stand-ins' vocabulary.
_SPECIAL = {"bos_token": "<|bos|>", "eos_token": "<|eos|>"}
_WORDS = ["".join(symbols) for symbols in itertools.product(_LETTERS + _OTHER, repeat=3)][len(_SPECIAL) :]
# Each message is padded to whole tokens, so that the next one starts on a boundary.
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role[:3] }}{{ message.content }}{{ '_' * (-(message.content | length) % 3) }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant'[:3] }}{% endif %}"
)


def write_tokenizer(folder: Path) -> None:
    vocabulary = {piece: token for token, piece in enumerate([*_SPECIAL.values(), *_WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=_OTHER * 3))
    tokenizer.normalizer = normalizers.Replace(Regex(f"[^{_LETTERS}]"), _OTHER)
    tokenizer.pre_tokenizer = pre_tokenizers.FixedLength(3)
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(list(_SPECIAL.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT_TEMPLATE, **_SPECIAL}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1))


def message_tokens(content: str) -> int:
    """With its role."""
    return 1 + math.ceil(len(content) / 3)


def random_text(tokens: int, generator: random.Random) -> str:
    return "".join(generator.choices(_WORDS, k=tokens))
