"""The OpenAI completions, chat completions and models API."""
