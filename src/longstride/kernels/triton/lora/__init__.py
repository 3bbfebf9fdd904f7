"""LoRA adapters around any GEMM, as the two products that Punica (Chen et al., 2023) calls shrink and expand."""
