"""What requests keep between steps: the paged KV cache, recurrent states, and the prefix tree that shares them."""
