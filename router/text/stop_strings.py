"""Incremental stop string matching."""

from bisect import bisect_right
from collections.abc import Iterable


class StopStrings:
    """A request's stop strings, sorted and prefix-free so that one binary search finds a match."""

    def __init__(self, stop_strings: Iterable[str]) -> None:
        self.sorted_strings: list[str] = []
        for string in sorted(stop_strings):
            if not (self.sorted_strings and string.startswith(self.sorted_strings[-1])):
                self.sorted_strings.append(string)
        self.first_characters = frozenset(string[0] for string in self.sorted_strings)


class StopChecker:
    """Matches one choice's text, buffering any suffix that is a prefix of a stop string."""

    def __init__(self, stop_strings: StopStrings) -> None:
        self.matched_string: str | None = None
        self.buffered_text = ""
        self._sorted_strings = stop_strings.sorted_strings
        self._first_characters = stop_strings.first_characters

    def feed(self, new_text: str) -> str:
        """Consume `new_text`, and return the text that is now known to precede any stop string."""
        strings, first_characters = self._sorted_strings, self._first_characters
        if not self.buffered_text and first_characters.isdisjoint(new_text):
            return new_text
        text = self.buffered_text + new_text
        safe_length = len(text)
        for start, character in enumerate(text):
            if character not in first_characters:
                continue
            suffix = text[start:]
            index = bisect_right(strings, suffix)
            if index and suffix.startswith(strings[index - 1]):
                self.matched_string, self.buffered_text = strings[index - 1], ""
                return text[:start]
            if index < len(strings) and strings[index].startswith(suffix):
                safe_length = min(safe_length, start)
        self.buffered_text = text[safe_length:]
        return text[:safe_length]
