"""Types and helpers that every layer shares: requests, settings, errors and processes."""
