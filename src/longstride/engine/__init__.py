"""Requests, the scheduler and the step runner: token ids in, token ids out."""
