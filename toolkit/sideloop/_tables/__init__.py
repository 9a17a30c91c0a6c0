"""Tables in and out of a batch: a prompt from each row, and typed columns from the replies."""
