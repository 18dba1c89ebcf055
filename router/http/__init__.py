"""The HTTP server, independent of the protocols that it serves."""
