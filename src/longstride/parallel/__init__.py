"""Several ranks: how they split a model, find each other, and stop together."""
