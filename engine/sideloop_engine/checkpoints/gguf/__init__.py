"""GGUF files, as llama.cpp's converter and quantizer write them."""
