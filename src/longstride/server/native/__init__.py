"""SGLang's native API: /generate, /tokenize and /detokenize."""
