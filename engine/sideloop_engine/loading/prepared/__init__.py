"""The prepared cache: what one load leaves on disk, so that the next needs neither torch nor transformers."""
