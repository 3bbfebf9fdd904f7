"""Speculative decoding: drafters propose draft tokens, and the policy decides how many of them to verify.

A request's *anchor* is its newest token, which the target has sampled but not yet read. A verify row is the anchor and
the draft tokens after it. Neither a drafter nor the policy can change an output: they decide only how fast it comes.
"""
