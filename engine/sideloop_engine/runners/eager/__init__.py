"""What the `paged` and `native` runners share: running stock torch modules on the engine's thread."""
