"""The file formats of weights. Each implements `Checkpoint` and `MatrixReader`."""
