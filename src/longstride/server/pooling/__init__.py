"""OpenAI's Embeddings API, and the rerank API of Cohere, Jina and vLLM."""
