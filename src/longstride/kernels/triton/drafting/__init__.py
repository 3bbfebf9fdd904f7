"""The kernels of speculative decoding: accepting drafts, staging draft steps, and the drafters' small ops."""
