"""The kernels of DeepSeek-V4: sparse MLA over a window and compressed KV, its indexer, mHC and Engram."""
