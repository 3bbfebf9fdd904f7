"""Embeddings and reranking, whose requests end with their prefill."""
