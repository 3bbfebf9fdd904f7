"""Turns the images of a request into inputs of the vision tower, and into the tokens that stand for them."""
