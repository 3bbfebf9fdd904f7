"""Finds a model's files, and reads its config and weights.

Imports point down this list:

- `loader`: what model code asks for its weights. `open_checkpoint` chooses the file format.
- `preflight`: a checkpoint as its headers describe it, before its weights are downloaded.
- `config`, `sentence_transformers` and `source`: config.json, the pooling files, and a model's files by name.
- `formats/`: one subpackage for each file format. Each implements `checkpoint.Checkpoint`.
- `quantization/`: one module for each `quant_method` of safetensors checkpoints.
- `weights/`: turns stored matrices into a back end's packed weights.
- `sources/`: the places that hold files, which are a local folder and the Hugging Face Hub.
- `tensors`, `mapped` and `settings`: memory-mapped tensors, and type-checked access to JSON objects.
"""
