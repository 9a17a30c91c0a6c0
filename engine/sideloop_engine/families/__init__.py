"""What each family of models computes, as a `ModelSpec`."""
