"""LoRA adapters on the way to the engine: reading their tensors, and knowing them by name."""
