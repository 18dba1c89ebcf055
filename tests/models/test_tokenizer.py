import json

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from kvbaton.models.hub import resolve_model
from kvbaton.models.tokenizer import compute_tokenizer_fingerprint, load_tokenizer
from support.checkpoints import SMOLLM, copy_checkpoint, get_tiny_checkpoint

TEXT = "The  12 cafés of 日本<|im_end|>\n\n 3 <extra> 🙂"


def test_tokenizer_fingerprint_never_changes_between_versions():
    """This also fails if a release of `tokenizers` changes its serialization."""
    tokenizer = load_tokenizer(get_tiny_checkpoint())
    assert compute_tokenizer_fingerprint(tokenizer) == "f4f06b2c28c634c8"


def test_saved_truncation_and_padding_change_neither_token_ids_nor_fingerprint(tmp_path):
    checkpoint = copy_checkpoint(get_tiny_checkpoint(), tmp_path)
    original, modified = load_tokenizer(checkpoint), load_tokenizer(checkpoint)
    modified.enable_truncation(3)
    modified.enable_padding(length=99)
    modified.save(str(checkpoint / "tokenizer.json"), pretty=False)
    reloaded = load_tokenizer(checkpoint)
    assert reloaded.encode(TEXT).ids == original.encode(TEXT).ids
    assert compute_tokenizer_fingerprint(reloaded) == compute_tokenizer_fingerprint(original)


def test_added_token_listed_only_in_the_tokenizer_config_is_loaded(tmp_path):
    checkpoint = copy_checkpoint(get_tiny_checkpoint(), tmp_path)
    original_fingerprint = compute_tokenizer_fingerprint(load_tokenizer(checkpoint))
    path = checkpoint / "tokenizer_config.json"
    added_tokens = {"added_tokens_decoder": {"320": {"content": "<extra>", "special": True}}}
    path.write_text(json.dumps(json.loads(path.read_text()) | added_tokens))
    token_ids = load_tokenizer(checkpoint).encode(TEXT).ids
    assert 320 in token_ids
    assert token_ids == AutoTokenizer.from_pretrained(checkpoint).encode(TEXT)
    assert compute_tokenizer_fingerprint(load_tokenizer(checkpoint)) != original_fingerprint


def test_tokenizer_from_the_hub_matches_transformers():
    checkpoint = resolve_model(SMOLLM, weights=False)
    expected = PreTrainedTokenizerFast.from_pretrained(checkpoint).encode(TEXT)
    assert load_tokenizer(checkpoint).encode(TEXT).ids == expected
