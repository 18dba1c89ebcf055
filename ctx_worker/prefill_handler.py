"""The commands of the context role."""

from ..core.tasks import gather_or_cancel
from ..proto.v1 import work_pb2
from ..worker.command_handler import CommandHandler
from .kv_send import send_kv
from .prefill import report_prefill_completion, start_prefill


class PrefillHandler(CommandHandler):
    """Prefills prompts in chunks, and sends each chunk's KV while the next one is computed."""

    role = "ctx"

    def handle_command(self, command: work_pb2.Order) -> None:
        if command.HasField("ship"):
            request_id = command.request_id
            self.start_task(request_id, self._prefill_and_send(request_id, command.ship))
        else:
            super().handle_command(command)

    async def _prefill_and_send(self, request_id: int, command: work_pb2.Ship) -> None:
        runtime, tokens = self.runtime, list(command.tokens)
        has_prompt_logprobs = command.HasField("prompt_logprobs")
        num_prompt_logprobs = command.prompt_logprobs if has_prompt_logprobs else None
        engine = runtime.engines.select_prefill_engine(len(tokens))
        with start_prefill(
            runtime, engine, tokens, command.cache_salt, num_prompt_logprobs
        ) as handle:
            await gather_or_cancel(
                send_kv(runtime, handle, command),
                report_prefill_completion(
                    self.updates, request_id, handle, has_prompt_logprobs=has_prompt_logprobs
                ),
            )
            runtime.num_cached_tokens += handle.sequence.num_cached_tokens
