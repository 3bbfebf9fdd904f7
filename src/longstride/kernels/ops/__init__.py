"""The contracts of the ops that back ends implement.

`core.Kernels` is what every back end must have. `GdnOps`, `DraftingOps`, `SparseMlaOps` and `HyperConnectionOps` are
optional op sets, which a layer or a drafter asks for with `Kernels.require` when it is built.
"""
