"""Times whole engine steps."""
