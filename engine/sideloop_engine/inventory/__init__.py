"""Models as things on disk: fetching, listing and describing them without serving them."""
