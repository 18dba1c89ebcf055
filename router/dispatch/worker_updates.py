"""Applies the events in a worker update to the dispatcher and its requests."""

import logging
from collections.abc import Mapping

from ...core.errors import GenerationError, InvalidRequestError, WireError
from ...proto.codec import WORKER_FINISH_REASON_FROM_WIRE, decode_logprobs
from ...proto.v1 import work_pb2
from .dispatcher import Dispatcher
from .request_state import Attempt
from .worker_handle import WorkerHandle

logger = logging.getLogger(__name__)

# A request is paused when its stream buffers more tokens and top logprobs than this (about 8 MB).
MAX_UNREAD_ENTRIES = 1 << 16


def handle_worker_update(
    dispatcher: Dispatcher, worker: WorkerHandle, update: work_pb2.Report
) -> None:
    """Process the fields of `update` from `worker` in order.

    Events of a released attempt are ignored, because an update can race with a cancel command.

    Raises:
        WireError: `update` is malformed.
    """
    attempts = dispatcher.attempts[worker]
    for lease in update.leases:
        if attempt := attempts.get(lease.request_id):
            attempt.handle_lease(lease)
    for started in update.started:
        if attempt := attempts.get(started.request_id):
            attempt.handle_started(started)
    for prefilled in update.prefilled:
        if attempt := attempts.get(prefilled.request_id):
            attempt.handle_prefilled(worker, prefilled)
            dispatcher.release_kv_sender(attempt)
            _release_if_finished(dispatcher, attempt)
    backpressured = _handle_tokens(attempts, update.tokens) if update.HasField("tokens") else set()
    for finished in update.finished:
        if attempt := attempts.get(finished.request_id):
            _handle_finished(attempt, finished)
            _release_if_finished(dispatcher, attempt)
    for request_id in update.paused:
        if attempt := attempts.get(request_id):
            dispatcher.handle_paused_attempt(attempt)
    for failure in update.failures:
        if attempt := attempts.get(failure.request_id):
            _handle_failure(dispatcher, attempt, failure)
    for attempt in backpressured:
        state = attempt.state
        if attempt is state.attempt and not state.stream.is_waiting_for_prompt_logprobs:
            dispatcher.pause_for_backpressure(state)
    if update.HasField("cache"):
        worker.apply_cache_events(update.cache)
    gained_capacity = dispatcher.registry.update_load(worker, update.load)
    # Dispatching scans the workers, so it is skipped for the common update with only tokens.
    if gained_capacity or update.started or update.prefilled or update.finished or update.failures:
        dispatcher.dispatch_queued_requests()
        dispatcher.advance_drain(worker)


def _handle_tokens(attempts: Mapping[int, Attempt], tokens: work_pb2.Tokens) -> set[Attempt]:
    """Append `tokens` to their streams, and return the attempts that exceed MAX_UNREAD_ENTRIES."""
    backpressured = set()
    entries = decode_logprobs(tokens.logprobs)
    columns = tokens.request_ids, tokens.choices, tokens.token_ids
    if len(set(map(len, columns))) > 1 or len(entries) != len(tokens.scored):
        raise WireError(
            f"Tokens: the parallel arrays differ in length: request_ids, choices and token_ids "
            f"have {list(map(len, columns))} entries; scored has {len(tokens.scored)} and "
            f"logprobs has {len(entries)}"
        )
    logprobs = dict(zip(tokens.scored, entries, strict=True))
    for index, (request_id, choice_index, token_id) in enumerate(zip(*columns, strict=True)):
        if attempt := attempts.get(request_id):
            state = attempt.state
            state.num_consecutive_crashes = 0
            stream = state.stream
            if choice_index >= len(stream.choices):
                raise WireError(f"Tokens: request {request_id} has no choice {choice_index}")
            choice = stream.choices[choice_index]
            if choice.finish_reason is None:
                stream.append_token(choice, token_id, logprobs.get(index), attempt.weight_version)
                if stream.num_unread_entries > MAX_UNREAD_ENTRIES:
                    backpressured.add(attempt)
    return backpressured


def _handle_finished(attempt: Attempt, finished: work_pb2.Finished) -> None:
    stream = attempt.state.stream
    if finished.reason not in WORKER_FINISH_REASON_FROM_WIRE:
        raise WireError(f"Finished: reason {finished.reason} is unknown to this router")
    if finished.choice >= len(stream.choices):
        raise WireError(f"Finished: request {attempt.id} has no choice {finished.choice}")
    if (choice := stream.choices[finished.choice]).finish_reason is None:
        stream.finish_choice(choice, WORKER_FINISH_REASON_FROM_WIRE[finished.reason])
        attempt.record_finished_choice()


def _release_if_finished(dispatcher: Dispatcher, attempt: Attempt) -> None:
    stream = attempt.state.stream
    if stream.is_finished and not stream.is_waiting_for_prompt_logprobs:
        # A worker holds the KV of a paused request until it receives a cancel command.
        dispatcher.release_request(attempt.state, cancel=attempt.is_pausing)


def _handle_failure(dispatcher: Dispatcher, attempt: Attempt, failure: work_pb2.Failure) -> None:
    state = attempt.state
    if failure.kind == work_pb2.FAILURE_KIND_TRANSFER:
        logger.warning("a KV transfer failed; retrying its request: %r", failure.message)
        dispatcher.handle_failed_transfer(attempt)
    elif failure.kind == work_pb2.FAILURE_KIND_INTERRUPTED:
        dispatcher.retry_request(state)
    elif failure.kind == work_pb2.FAILURE_KIND_INVALID:
        dispatcher.fail_request(state, InvalidRequestError(failure.field, failure.message))
    else:
        dispatcher.fail_request(state, GenerationError(failure.message))
