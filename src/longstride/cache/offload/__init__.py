"""The host cache and the disk cache, which keep pages and state snapshots after the device has evicted them.

This folder moves the bytes, on each rank. `engine.offloader` decides on rank 0 what is moved.
"""
