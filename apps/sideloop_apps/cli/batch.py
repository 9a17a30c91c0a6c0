"""`sideloop batch`: a prompt for each row of a table file, and the answers as new columns."""

from __future__ import annotations

import argparse
import itertools
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sideloop

from ..terminal.settings import REPLY_SETTINGS
from ..terminal.text import decode, one_line
from .command import Commands, add_command
from .flags import LOAD_FLAGS, MODEL_HELP, Flags, add_flags, flag_values, json_value, load_model

_ROW_FLAGS: Flags = {
    "system": (str, "a system prompt"),
    "raw": (bool, "continue the text, without the chat template"),
    **{name: flag for name, flag in REPLY_SETTINGS.items() if name not in ("json_schema", "choices")},
    "max_tokens": (int, "the longest reply (default: 2,048, and a row that reaches it counts as failed)"),
    "timeout": (float, "seconds for each row"),
}
_MARKUP = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|([{}])")
_FAILURES_SHOWN = 3
_EXAMPLE = r"""sideloop batch tickets.csv --template "Sum this up: {title}\n\n{body}" --output summed.csv
sideloop batch reviews.xlsx --template "Is this good or bad? {text}" --choices good bad -o labelled.xlsx
sideloop batch tickets.jsonl --template-file prompt.txt --json-schema ticket.json -o tickets.parquet"""


def _say(message: str) -> None:
    print(f"sideloop: {one_line(message)}", file=sys.stderr)


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding, as cp1252 and shift_jis are") from None
    return name


def _character(text: str) -> str:
    if len(character := "\t" if text in ("\\t", "tab") else text) > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not one character")
    return character


def _template(arguments: argparse.Namespace) -> str:
    if (file := arguments.template_file) is not None:
        return decode(file.read_bytes(), str(file)).removesuffix("\n")
    # A shell leaves \n as two characters.
    return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t"}.get(match[1], "\\"), arguments.template)


def _fields(template: str) -> list[str]:
    """What stands between braces. It is needed before there is a model, to find the header and check the columns."""
    marks = list(_MARKUP.finditer(template))
    if lone := next((mark[2] for mark in marks if mark[2]), None):
        raise sideloop.InvalidRequestError(
            f"The template has a {lone!r} without its pair. For a brace itself, write {{{{ or }}}}."
        )
    fields = list(dict.fromkeys(mark[1] for mark in marks if mark[1] is not None))
    if not fields or not all(map(str.strip, fields)):
        raise sideloop.InvalidRequestError("The template must name a column between braces, as in {text}.")
    return fields


def _schema(given: str) -> Any:
    is_inline = given.lstrip().startswith("{")
    try:
        return json_value(given if is_inline else decode(_path(given).read_bytes(), given))
    except argparse.ArgumentTypeError as error:
        raise sideloop.InvalidRequestError(f"{'--json-schema' if is_inline else given} is {error}.") from None


def _settings(arguments: argparse.Namespace) -> dict[str, Any]:
    settings = {name: value for name, value in flag_values(arguments, _ROW_FLAGS).items() if value is not None}
    if arguments.json_schema is not None:
        settings["json_schema"] = _schema(arguments.json_schema)
    sampling = {name: value for name, value in settings.items() if name in sideloop.SAMPLING_FIELDS}
    sideloop.SamplingParams(**sampling)  # checks them before the model loads
    if (labels := arguments.choices) is None:
        return settings
    if sampling:
        flag = next(iter(sampling)).replace("_", "-")
        arguments.usage_error(f"--choices takes the likeliest label and writes no reply, so --{flag} has no effect")
    labels = [label.strip() for label in labels[0].split(",")] if len(labels) == 1 else labels
    if not all(labels) or not len(labels) == len(set(labels)) > 1:
        arguments.usage_error("--choices takes two or more different labels, as in --choices good bad")
    return settings | {"labels": labels}


def _check_distinct(files: Mapping[str, Path]) -> None:
    for (role, path), (other_role, other) in itertools.combinations(files.items(), 2):
        both_exist = path.exists() and other.exists()
        if path.samefile(other) if both_exist else os.path.realpath(path) == os.path.realpath(other):
            raise sideloop.InvalidRequestError(
                f"The {other_role}, {other}, is the same file as the {role}. Choose another."
            )


def _batch(arguments: argparse.Namespace) -> None:
    from .. import tables

    source, target = arguments.input, arguments.output
    template, settings, output = _template(arguments), _settings(arguments), tables.Output(target, source)
    checkpoint = arguments.checkpoint or Path(f"{target}.checkpoint")
    _check_distinct({"input": source, "output": target, "checkpoint": checkpoint})
    fields = _fields(template)
    reading = tables.Reading(fields, arguments.encoding, arguments.delimiter, arguments.quote, arguments.sheet)
    table = tables.read_table(source, reading)
    cells = tables.prompt_cells(table, fields)
    output.rehearse(table)
    for note in table.notes:
        _say(f"{source}: {note}")

    with load_model(arguments) as handle:
        is_resumed, shows_bar = checkpoint.exists(), sys.stderr.isatty()
        if is_resumed:
            _say(f"Resuming from {checkpoint}. A row is done again if its prompt, the model or a setting has changed.")
        batch = handle.batch(cells, template=template, checkpoint=checkpoint, progress=shows_bar, **settings)
        try:
            cut = tables.cut_replies(batch, settings.get("max_tokens"), handle.max_model_len)
            output.write(tables.with_answers(table, batch, cut))
        except BaseException:
            batch.cancel()
            print(file=sys.stderr, end="\n" * shows_bar)
            _say(f"Stopped. The rows so far are in {checkpoint}: run the command again, or give that as --checkpoint.")
            raise

    errors = dict(sorted((batch.errors | cut).items()))
    if not errors and arguments.checkpoint is None:
        checkpoint.unlink(missing_ok=True)
    _say(f"Wrote {_rows(len(table))} to {target}, with {', '.join(batch.columns)}. {len(errors):,} failed.")
    for position, error in itertools.islice(errors.items(), _FAILURES_SHOWN):
        _say(f"row {position + 1:,}: {error}")
    if cut:
        _say(f"Cut short by the context or the default limit: {_rows(len(cut))}.")
    if errors:
        raise sideloop.SideloopError(
            f"{len(errors):,} of {_rows(len(table))} failed, and the column {batch.columns[-1]!r} says why. "
            f"The others stay in {checkpoint}, for when you run the command again."
        )


def add_commands(commands: Commands) -> None:
    summary = "run a prompt over each row of a table, and add the answers as columns"
    parser = add_command(commands, "batch", _batch, summary, example=_EXAMPLE)
    parser.usage = "%(prog)s INPUT --template TEXT --output FILE [options]"
    parser.add_argument("input", type=_path, metavar="INPUT", help="a .csv, .tsv, .jsonl, .parquet or .xlsx file")
    parser.add_argument("-o", "--output", type=_path, required=True, metavar="FILE", help="in any of those formats")
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument(
        "--template", metavar="TEXT", help="the prompt, with {column} for a cell and \\n for a line break"
    )
    prompt.add_argument("--template-file", type=_path, metavar="FILE", help="a text file with the template")
    parser.add_argument("-m", "--model", default=sideloop.DEFAULT_MODEL, help=MODEL_HELP)
    answer = parser.add_mutually_exclusive_group()
    answer.add_argument("--json-schema", metavar="FILE", help="a JSON schema, each of whose fields becomes a column")
    answer.add_argument(
        "--choices", nargs="+", action="extend", metavar="LABEL", help="give the likeliest, and its probability"
    )
    parser.add_argument(
        "--checkpoint",
        type=_path,
        metavar="FILE",
        help="keep finished rows here (default: beside the output, until every row has an answer)",
    )
    reading = parser.add_argument_group("input options")
    reading.add_argument("--encoding", type=_encoding, metavar="NAME", help="such as cp1252 (default: UTF-8)")
    reading.add_argument("--delimiter", type=_character, metavar="C", help="such as ';' or tab (default: detected)")
    reading.add_argument("--quote", type=_character, metavar="C", help="'' if nothing is quoted (default: detected)")
    reading.add_argument("--sheet", metavar="NAME", help="of a workbook (default: the one with the template's columns)")
    add_flags(parser, "reply options", _ROW_FLAGS, repeat_lists=True)
    add_flags(parser, "model options", LOAD_FLAGS)
