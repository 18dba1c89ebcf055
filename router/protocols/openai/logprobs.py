"""Serializes logprobs as JSON text, in the chat and the legacy completions format."""

from collections.abc import Iterable, Sequence
from functools import cache
from json.encoder import encode_basestring_ascii as quote_json
from math import inf

from ....core.request import TokenLogprob
from ...text.vocabulary import Vocabulary

# JSON cannot represent -inf; OpenAI sends this value instead.
_MIN_LOGPROB = -9999.0


def format_logprob(logprob: float) -> str:
    return repr(logprob if logprob > -inf else _MIN_LOGPROB)


class LogprobFormatter:
    """Shared by all requests, because it caches the JSON text of each token."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._get_token_json = cache(self._build_token_json)
        self._get_entry_prefix = cache(self._build_entry_prefix)

    def format_entries(self, token_ids: Sequence[int], logprobs: Sequence[TokenLogprob]) -> str:
        """Return the elements of the chat format's `content` array, without brackets."""
        return ",".join(
            f"{self._get_entry_prefix(token_id)}{format_logprob(entry.logprob)}"
            f',"top_logprobs":[{self._format_top_entries(entry)}]}}'
            for token_id, entry in zip(token_ids, logprobs, strict=True)
        )

    def format_columns(
        self,
        token_ids: Sequence[int],
        logprobs: Sequence[TokenLogprob | None],
        text_offsets: Iterable[int],
    ) -> list[str]:
        """Return the elements of `tokens`, `token_logprobs`, `top_logprobs` and `text_offset`."""
        return [
            ",".join(map(self._get_token_json, token_ids)),
            ",".join([format_logprob(entry.logprob) if entry else "null" for entry in logprobs]),
            ",".join(map(self._format_top_object, token_ids, logprobs)),
            ",".join(map(str, text_offsets)),
        ]

    def _format_top_entries(self, entry: TokenLogprob) -> str:
        return ",".join(
            [
                f"{self._get_entry_prefix(token_id)}{format_logprob(logprob)}}}"
                for token_id, logprob in entry.top
            ]
        )

    def _format_top_object(self, sampled_token_id: int, entry: TokenLogprob | None) -> str:
        if entry is None:
            return "null"
        # Distinct tokens can have the same text; the key goes to the more probable one.
        top_logprobs: dict[str, float] = {}
        for token_id, logprob in (*entry.top, (sampled_token_id, entry.logprob)):
            top_logprobs.setdefault(self._get_token_json(token_id), logprob)
        members = [f"{key}:{format_logprob(logprob)}" for key, logprob in top_logprobs.items()]
        return "{" + ",".join(members) + "}"

    def _build_token_json(self, token_id: int) -> str:
        data = self._vocabulary.token_bytes[token_id]
        if self._vocabulary.token_texts[token_id] is None:
            return quote_json("bytes:" + "".join(f"\\x{byte:02x}" for byte in data))
        return quote_json(data.decode())

    def _build_entry_prefix(self, token_id: int) -> str:
        byte_values = list(self._vocabulary.token_bytes[token_id])
        return f'{{"token":{self._get_token_json(token_id)},"bytes":{byte_values},"logprob":'
