"""The `native` runner: any causal language model, with its own cache for each sequence."""
