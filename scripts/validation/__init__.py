"""Checks that take too long, or need too much hardware, for the test suite."""
