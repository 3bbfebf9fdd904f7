"""The layout of a step, the contracts of its ops (`ops/`), and the back ends that implement them."""
