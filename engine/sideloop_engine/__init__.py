"""The inference engine. It is internal: programs use the `sideloop` package."""
