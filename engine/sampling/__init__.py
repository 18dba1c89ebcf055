"""Logits processing, token sampling and logprobs."""
