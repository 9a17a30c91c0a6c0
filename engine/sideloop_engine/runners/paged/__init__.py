"""The `paged` runner: stock transformers modules on one packed row, with our attention over a paged cache."""
