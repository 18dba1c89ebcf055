"""Text processing: chat templates, tokenization, stop strings, output parsers and grammars."""
