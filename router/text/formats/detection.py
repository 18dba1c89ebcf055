"""Detects a checkpoint's chat format."""

from collections.abc import Mapping

from .base import ChatFormat
from .harmony import HARMONY_TOKENS, HarmonyFormat
from .tagged_json import TaggedJsonFormat


def detect_chat_format(template_source: str, added_token_ids: Mapping[str, int]) -> ChatFormat:
    if "<|channel|>" in template_source and added_token_ids.keys() >= set(HARMONY_TOKENS):
        return HarmonyFormat(added_token_ids)
    return TaggedJsonFormat(template_source, added_token_ids)
