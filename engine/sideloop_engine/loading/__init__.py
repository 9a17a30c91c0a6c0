"""From a name to a loaded model, and its later changes of weights."""
