"""The step's layout, one typed interface to its operations, and the back ends that implement it."""
