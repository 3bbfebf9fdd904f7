"""The drafters, which propose draft tokens."""
