"""What a load would make of a model, from its small files alone."""

from __future__ import annotations

import copy

import torch
import transformers

from ..checkpoints.checkpoint import weight_files
from ..checkpoints.gguf.choosing import full_name
from ..errors import LoadError, UnsupportedError
from ..families.lengths import read_lengths
from ..families.spec import ModelSpec
from ..loading.configs import chat_tokenizer, read_tokenizer
from ..loading.cuda import admit_to_cuda
from ..loading.finding import Found
from ..loading.placing import tries_cuda, tries_fused
from ..loading.room import ROUNDED_BYTES, holds_codes
from ..loading.towers import TowerLoader, open_files
from ..modules.devices import choose_device
from ..modules.source import FileSource
from ..protocol.options import LoadOptions
from ..runners.packed.admission import admit
from ..text.encoder import PromptEncoder
from ..vision.images import ImagePolicy
from ..vision.layout import ImageExpander
from .records import Description

_WITH_KERNELS = ("fused", "cuda")
_NOT_FUSED = "paged or native"  # only a trial with the weights tells which


def choose_runner(source: FileSource, options: LoadOptions) -> tuple[ModelSpec | None, str, str | None]:
    """The spec if there is one, the runner, and why it has no kernels of ours."""
    device, other = choose_device(source, options), _NOT_FUSED if options.runner == "auto" else options.runner
    spec = None
    if tries_cuda(source, options, device.type):
        try:
            return admit_to_cuda(source, options, device), "cuda", None
        except UnsupportedError as error:
            if options.runner == "cuda":
                raise LoadError(f"{source.name!r} is not supported: {error}.") from None
    try:
        (spec := admit(source)).lengths.held_steady("fused", options)
    except UnsupportedError as error:
        if options.needs_kernels:
            raise LoadError(f"{source.name!r} is not supported: {error}.") from None
        return spec, other, str(error)
    if tries_fused(source, options, device.type):
        return spec, "fused", None
    return spec, other, f"it would run on {device}" if options.runner == "auto" else f"runner={other!r} was asked for"


def describe(found: Found, options: LoadOptions) -> Description:
    files = found.model
    assert files is not None
    names = weight_files(files)
    sizes, is_downloaded = list(map(files.size_of, names)), all((files.folder / name).is_file() for name in names)
    name, file_bytes = full_name(found.adapter or files), None if None in sizes else sum(filter(None, sizes))
    if files.chosen and not is_downloaded:
        return Description(name, False, file_bytes)
    source = open_files(files, options.trust_remote_code)
    spec, runner, reason = choose_runner(source, options)
    tokenizer = read_tokenizer(source, options, found.tokenizer)
    vision = TowerLoader(source, tokenizer, options)
    expander = ImageExpander(vision.tower.marks, vision.tower.family.expand) if vision.tower else None
    prompts = PromptEncoder(chat_tokenizer(tokenizer), 2**20, "", ImagePolicy(), expander)
    lengths = spec.lengths if spec else read_lengths(source.config.get_text_config(decoder=True))
    parameters = spec.num_weights if spec else _count_parameters(source)
    if holds_codes(source):
        memory = {"as stored": file_bytes} if file_bytes and runner in _WITH_KERNELS else {}
        precisions = {} if runner in _WITH_KERNELS else {"float32": 4.0, "16 bits": 2.0}
    else:
        memory, precisions = {}, {"float32": 4.0, "16 bits": 2.0} | (ROUNDED_BYTES if spec else {})
        if runner in _WITH_KERNELS and _is_in_16_bits(source):
            del precisions["float32"]  # the kernels widen them as they read
    return Description(
        name,
        is_downloaded,
        file_bytes,
        family=getattr(source, "whole_config", source.config).model_type,
        parameters=parameters,
        context_length=min(lengths.usual, lengths.steady) if runner in _WITH_KERNELS else lengths.usual,
        runner=runner,
        runner_reason=reason,
        memory_bytes=memory | {kind: int(size * parameters) for kind, size in precisions.items() if parameters},
        tools=prompts.takes_tools,
        thinking=prompts.thinks,
        images=vision.required or (runner == "fused" and vision.may_join_on_fused),
    )


def _is_in_16_bits(source: FileSource) -> bool:
    return str(getattr(source, "whole_config", source.config).dtype).endswith("16")


def _count_parameters(source: FileSource) -> int | None:
    """Of a model with no memory behind it."""
    if source.trust_remote_code:  # its code may do anything as it is built
        return None
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(source.config), trust_remote_code=False)
    except ValueError as error:
        raise LoadError(f"{source.name!r} is not supported: {str(error).splitlines()[0]}") from error
    return sum(parameter.numel() for parameter in model.parameters())
