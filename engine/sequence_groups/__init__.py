"""The sequences of one request, for parallel sampling and for beam search."""
