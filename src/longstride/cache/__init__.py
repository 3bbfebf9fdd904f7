"""What requests keep between steps: KV pages and recurrent states."""
