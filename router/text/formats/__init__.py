"""Chat formats: how each model family delimits reasoning, tool calls and content."""
