"""One short file a model family, built from shared layers."""
