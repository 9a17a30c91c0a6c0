"""Text in and out: prompts to tokens, and tokens to a reply."""
