"""transformers' modules: building them, copies that share weights, live models and devices."""
