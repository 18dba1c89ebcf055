"""The generation (decode) role: leases blocks, receives KV and streams tokens."""
