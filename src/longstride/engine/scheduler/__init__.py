"""The scheduler chooses each step's rows, and turns its results into outputs. It knows no tensors.

Nothing outside this folder writes a `Request`. Start with `scheduler`, which calls the rest in the order of a step:
`admission`, `rows`, `constraints` and `outputs`. They share what is in `state`.
"""
