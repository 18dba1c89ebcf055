"""The context (prefill) role: chunked prefill, and sending the resulting KV."""
