"""Loads a checkpoint's tokenizer."""

from collections.abc import Sequence
from pathlib import Path

import xxhash
from llguidance import LLTokenizer
from tokenizers import AddedToken, Tokenizer

from ..core.errors import CheckpointError
from .hub import read_json

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(model_directory: Path) -> Tokenizer:
    path = model_directory / "tokenizer.json"
    if not path.exists():
        raise CheckpointError(
            f"{model_directory} has no tokenizer.json; write one with transformers: "
            "AutoTokenizer.from_pretrained(directory).save_pretrained(directory)"
        )
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # `tokenizers` raises no narrower exception type.
        raise CheckpointError(f"cannot read {path}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    _add_config_tokens(tokenizer, model_directory)
    return tokenizer


def _add_config_tokens(tokenizer: Tokenizer, model_directory: Path) -> None:
    """Some checkpoints list added tokens only in tokenizer_config.json."""
    tokenizer_config = read_json(model_directory / "tokenizer_config.json", required=False)
    added_tokens = tokenizer_config.get("added_tokens_decoder") or {}
    existing = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens(
        [
            AddedToken(
                token["content"],
                **{flag: token[flag] for flag in _ADDED_TOKEN_FLAGS if flag in token},
            )
            for _, token in sorted(added_tokens.items(), key=lambda item: int(item[0]))
            if token["content"] not in existing
        ]
    )


def build_grammar_tokenizer(
    tokenizer: Tokenizer,
    vocab_size: int,
    eos_token_ids: Sequence[int],
    slices: list[str] | None = None,
) -> LLTokenizer:
    """Build the vocabulary that the router validates grammars with and that workers mask."""
    return LLTokenizer(
        tokenizer.to_str(),
        n_vocab=max(vocab_size, tokenizer.get_vocab_size()),
        eos_token=list(eos_token_ids) or None,
        slices=slices,
    )


def compute_tokenizer_fingerprint(tokenizer: Tokenizer) -> str:
    """Hash the vocabulary and every rule of `tokenizer`, independently of its file's formatting.

    Peers compare the result in the handshake. It hashes the serialization of `tokenizers`, so it
    changes if that format does, or if `load_tokenizer` configures the tokenizer differently.
    """
    return xxhash.xxh3_64_hexdigest(tokenizer.to_str().encode())
