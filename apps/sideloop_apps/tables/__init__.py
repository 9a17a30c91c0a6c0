"""Reading and writing table files. Each format is a module with a `read` and a `write`."""

from .files import Output, read_table
from .labelling import cut_replies, prompt_cells, with_answers
from .table import Column, Reading, Table

__all__ = ["Column", "Output", "Reading", "Table", "cut_replies", "prompt_cells", "read_table", "with_answers"]
