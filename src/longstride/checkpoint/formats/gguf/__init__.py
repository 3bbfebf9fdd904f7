"""Presents a GGUF file as the Hugging Face checkpoint from which llama.cpp's converter made it.

`model` ties the parts together. To support another quantization type, add it to `quant_types`. Another architecture
goes in `architectures`, and any new names of its tensors in `names`.
"""
