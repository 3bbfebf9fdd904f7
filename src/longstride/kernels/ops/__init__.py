"""The contracts of the ops that back ends implement.

`core.Kernels` is what every back end must have. The others, such as `GdnOps`, `Mamba2Ops` and `DraftingOps`, are
optional op sets, which a layer or a drafter asks for with `Kernels.require` when it is built.
"""
