"""A tokenizer for random weights. It is as large as the model's vocabulary, so every token that is drawn has a text."""

from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvgate.engine.checkpoint import ModelError, read_settings

_CONTROLS = ("<|im_start|>", "<|im_end|>")
_SPACE = "\u0120"  # as a byte-level vocabulary spells it
_MOST_TOKENS = 1 << 20

SETTINGS = {
    "eos_token": _CONTROLS[1],
    "chat_template": (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant\n"
    ),
}


def generate_tokenizer(folder: Path) -> Tokenizer:
    """The bytes, then ever longer runs of small letters, with and without a leading space, then ChatML's controls."""
    config, letters = read_settings(folder / "config.json"), sorted(pre_tokenizers.ByteLevel.alphabet())
    text_config = config.get("text_config")
    size = (text_config if isinstance(text_config, dict) else config).get("vocab_size")
    least = len(letters) + len(_CONTROLS)
    if type(size) is not int or not least <= size <= _MOST_TOKENS:
        raise ModelError(
            f"Random weights need a `vocab_size` from {least} to {_MOST_TOKENS} in {folder / 'config.json'}, "
            f"and it has {size!r}."
        )
    runs = (run for more in count(1) for run in product(_SPACE + ascii_lowercase, *[ascii_lowercase] * more))
    words = ["".join(run) for run in islice(runs, size - least)]
    merges = [(word[:2], word[2:]) if len(word) > 2 else (word[0], word[1]) for word in words]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(letters + words)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_CONTROLS))
    return tokenizer
