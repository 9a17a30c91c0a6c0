"""Reading the files that users attach: text, PDF, Word and HTML."""
