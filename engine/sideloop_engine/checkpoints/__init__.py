"""From the Hub or a folder to named tensors."""
