"""The output buffer of one request, written by the dispatcher and read by the frontend."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ...core.errors import KvbatonError
from ...core.request import FinishReason, StageTimes, TokenizedRequest, TokenLogprob
from .wakeup_batcher import WakeupBatcher


@dataclass(slots=True)
class ChoiceState:
    """The cumulative output of one choice. The reader tracks its own offset into `token_ids`.

    `token_ids` includes a final EOS or stop token. `weight_versions` has one entry per token.
    """

    index: int
    token_ids: list[int] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    unread_logprobs: deque[TokenLogprob] = field(default_factory=deque)

    def pop_logprobs(self, count: int) -> list[TokenLogprob]:
        return [self.unread_logprobs.popleft() for _ in range(count)]


class TokenStream:
    """Accumulates a request's output across attempts. Writes never block on a slow reader.

    Args:
        request: The request whose output this stream carries.
        wakeup_batcher: Schedules the wakeup of a reader that is blocked in `read`.
        on_stop: Called with a choice's index when the reader stops that choice.
        on_close: Called when the reader closes the stream.
    """

    def __init__(
        self,
        request: TokenizedRequest,
        wakeup_batcher: WakeupBatcher,
        on_stop: Callable[[int], None],
        on_close: Callable[[], None],
    ) -> None:
        self.request = request
        self.choices = [ChoiceState(i) for i in range(request.sampling.num_return_sequences)]
        # One entry per prompt token except the first; set before the first `read` returns.
        self.prompt_logprobs: list[TokenLogprob] | None = None
        self.cached_tokens = 0
        self.times = StageTimes()
        # The number of tokens and top logprobs appended since the last `read`.
        self.num_unread_entries = 0
        # Set while the request is paused for backpressure; the next `read` calls it to resume.
        self.on_next_read: Callable[[], None] | None = None
        self._num_unfinished = len(self.choices)
        self._wakeup_batcher = wakeup_batcher
        self._on_stop = on_stop
        self._on_close = on_close
        self._updated_choices: dict[int, ChoiceState] = {}
        self._error: KvbatonError | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_finished(self) -> bool:
        return not self._num_unfinished

    @property
    def is_waiting_for_prompt_logprobs(self) -> bool:
        """Prompt logprobs come from the context worker, so output tokens can arrive before them."""
        return self.prompt_logprobs is None and self.request.sampling.prompt_logprobs is not None

    async def read(self) -> list[ChoiceState]:
        """Wait for and return the choices updated since the last read.

        An empty list means that every choice has finished. An error passed to `fail` is raised
        once the buffered output has been read.
        """
        if resume := self.on_next_read:
            self.on_next_read = None
            resume()
        while (
            self._num_unfinished and not self._updated_choices
        ) or self.is_waiting_for_prompt_logprobs:
            if self._error:
                raise self._error
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        updated_choices = list(self._updated_choices.values())
        self._updated_choices.clear()
        self.num_unread_entries = 0
        return updated_choices

    def stop_choice(self, choice: ChoiceState) -> None:
        """Finish `choice` because the reader matched a stop string. `read` omits it afterwards."""
        if choice.finish_reason is None:
            self.finish_choice(choice, "stop")
            self._on_stop(choice.index)
        self._updated_choices.pop(choice.index, None)

    def close(self) -> None:
        """Cancel any remaining work. The reader must call this on every exit path."""
        self._on_close()

    def append_token(
        self, choice: ChoiceState, token_id: int, logprob: TokenLogprob | None, weight_version: int
    ) -> None:
        self.num_unread_entries += 1
        choice.token_ids.append(token_id)
        choice.weight_versions.append(weight_version)
        if logprob is not None:
            choice.unread_logprobs.append(logprob)
            self.num_unread_entries += len(logprob.top)
        self._updated_choices[choice.index] = choice
        self._wake_reader()

    def finish_choice(self, choice: ChoiceState, reason: FinishReason) -> None:
        choice.finish_reason = reason
        self._num_unfinished -= 1
        self._updated_choices[choice.index] = choice
        self._wake_reader()

    def set_prompt_logprobs(self, logprobs: list[TokenLogprob]) -> None:
        self.prompt_logprobs = logprobs
        self._wake_reader()

    def discard_output(self) -> None:
        """Reset all choices. Requires `is_waiting_for_prompt_logprobs`, so that none was read."""
        self.choices[:] = [ChoiceState(choice.index) for choice in self.choices]
        self._num_unfinished = len(self.choices)
        self._updated_choices.clear()

    def fail(self, error: KvbatonError) -> None:
        self._error = error
        self._wake_reader()

    def _wake_reader(self) -> None:
        if self._waiter is not None:
            self._wakeup_batcher.schedule_wakeup(self._waiter)
            self._waiter = None
