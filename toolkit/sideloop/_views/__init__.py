"""Results as HTML and Markdown, in notebooks and Gradio."""
