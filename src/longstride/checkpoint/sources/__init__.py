"""The places that hold a model's files: a local folder, or a repository on the Hugging Face Hub."""
