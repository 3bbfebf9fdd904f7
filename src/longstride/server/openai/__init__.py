"""OpenAI's Completions and Chat Completions APIs."""
