"""The load client, and the load generator processes that run it."""
