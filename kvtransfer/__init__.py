"""KV cache transfer between workers: framing, checksums and transports."""
