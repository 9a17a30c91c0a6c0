"""Images in prompts: reading them, finding their tokens, and turning them into embeddings."""
