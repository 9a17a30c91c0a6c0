"""Which GGUF file a name stands for, if any."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath

from ...errors import LoadError
from ...system.progress import notify
from ..filenames import PART
from ..files import ModelFiles
from .header import is_gguf

_DEFAULT_TAG = "Q4_K_M"
_TAGGED = re.compile(r"(..+):([\w.-]+)", re.DOTALL)  # not a drive letter
_TAG = re.compile(
    r"(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|K|S|M|L|XX?S|XL|NL|R\d))*|B?FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])",
    re.IGNORECASE,
)
# Projectors, draft models and macOS's companion files.
_BESIDE_MODELS = re.compile(r"mmproj|(^|/)(\._|mtp[-/]|eagle3-|dflash-|dspark-)", re.IGNORECASE)
_OTHER_WEIGHTS = re.compile(r"(pytorch_)?model[^/]*\.(safetensors|bin)(\.index.*\.json)?|(.*/)?adapter_config\.json")


def model_files(
    model: str | os.PathLike[str],
    gguf_file: str | None,
    revision: str | None,
    with_code: bool,
    check_cancelled: Callable[[], None],
    *,
    update: bool = False,
    fetch_chosen: bool = True,
    before_download: Callable[[], None] = lambda: None,
) -> ModelFiles:
    """Their `chosen` is the GGUF file, if that is what the model is."""
    name, tag = os.fspath(model), None
    if not os.path.exists(os.path.expanduser(name)) and (tagged := _TAGGED.fullmatch(name)):
        model, tag = tagged[1] if isinstance(model, str) else Path(tagged[1]), tagged[2]
    path = Path(os.path.expanduser(model))
    if gguf_file and (tag or os.path.isfile(path)):
        raise LoadError(f"{name!r} names a file, and so does gguf_file={gguf_file!r}. Pass only one.")
    if os.path.isfile(path) and not tag and (path.suffix.lower() == ".gguf" or is_gguf(path)):
        if revision is not None:
            raise LoadError(f"revision={revision!r} applies to Hub models, and {name!r} is a file.")
        files = ModelFiles(path.absolute().parent, None, False, check_cancelled)
        files.chosen = path.name
    elif path.suffix.lower() == ".gguf" and not os.path.exists(path):
        raise LoadError(
            f"The file {name!r} does not exist. On the Hub, name one as in 'org/repo:Q4_K_M', or with gguf_file=."
        )
    else:
        files = ModelFiles(
            model,
            revision,
            with_code,
            check_cancelled,
            partial(_choose, os.fspath(model), tag, gguf_file),
            is_named=lambda chosen: chosen == gguf_file or _is_tagged(chosen, tag or ""),
            update=update,
            fetch_chosen=fetch_chosen,
            before_download=before_download,
        )
    if files.chosen and files.is_offline and not (tag or gguf_file or _tag_of(files.chosen).upper() == _DEFAULT_TAG):
        notify(f"the Hub is out of reach, so {name!r} is {files.chosen}, the only one of its files in the cache.")
    files.name = name
    return files


def _tag_of(filename: str) -> str:
    """From its name or its folder's. Without one there, its whole name serves."""
    stem = PART.sub("", filename)[: -len(".gguf")]
    return str((_TAG.findall(stem) or [stem])[-1])


def full_name(files: ModelFiles) -> str:
    """What loads these same files from any folder."""
    if files.is_folder:
        return str((files.folder / (files.chosen or "")).resolve())
    return tagged_name(files.source, files.chosen) if files.chosen else files.source


def tagged_name(repository: str, filename: str) -> str:
    return f"{repository}:{_tag_of(filename)}"


def _is_tagged(filename: str, tag: str) -> bool:
    return tag.lower() in (_tag_of(filename).lower(), filename.lower())


def is_model(filename: str) -> bool:
    is_matrix = "imatrix" in filename.lower() and not _TAG.search(filename)
    return filename.lower().endswith(".gguf") and not is_matrix and not _BESIDE_MODELS.search(filename)


def _choose(source: str, tag: str | None, gguf_file: str | None, filenames: list[str]) -> str | None:
    if gguf_file and (gguf_file in filenames or os.path.isfile(Path(source, gguf_file).expanduser())):
        return gguf_file
    found = list(filter(is_model, filenames))
    found = [name for name in found if (part := PART.search(name)) is None or int(part[1]) == 1] or found[:1]
    if gguf_file:
        raise LoadError(f"{source!r} has no file {gguf_file!r}. Its GGUF files are: {', '.join(found) or 'none'}.")
    if not tag and (not found or any(map(_OTHER_WEIGHTS.fullmatch, filenames))):
        return None
    if not tag and len(found) == 1:
        return found[0]
    wanted = (tag or _DEFAULT_TAG).lower()
    matches = [name for name in found if _is_tagged(name, wanted)]
    matches = matches or [name for name in found if _tag_of(name).lower() == f"ud-{wanted}"]
    if len({PART.sub("", PurePosixPath(name).name).lower() for name in matches}) > 1:
        raise LoadError(f"{source!r} has several {wanted.upper()} files. Pass one as gguf_file=: {', '.join(matches)}.")
    if matches:
        return min(matches, key=len)  # the same model may be there both whole and in parts
    tags = sorted(set(map(_tag_of, found)))
    if not tags:
        raise LoadError(f"{source!r} has no GGUF files, so it has no {tag}. Drop the tag.")
    raise LoadError(
        f"{source!r} has no {tag or _DEFAULT_TAG} file. It has {', '.join(tags)}. Name one as in '{source}:{tags[0]}'."
    )
