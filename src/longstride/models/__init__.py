"""The model families. Each is one short file that builds a `Decoder` from the shared layers in `layers/`."""
