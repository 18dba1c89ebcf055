"""The router: serves the public APIs and dispatches each request to workers."""
