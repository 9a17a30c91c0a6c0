"""Ready-made programs on the public sideloop API."""
