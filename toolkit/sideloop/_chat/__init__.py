"""The chat that the Gradio page and the notebook widget share. Its front end is in `_views/web`."""
