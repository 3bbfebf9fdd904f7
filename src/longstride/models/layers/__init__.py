"""The layers that model families share, one to a file, and the builder that they are made with."""
