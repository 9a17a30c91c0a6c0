"""From a name to everything that an engine needs."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..options import LoadOptions
from ..request import RequestRules
from ..runners.base import Runner
from ..runners.fused import FusedRunner, compile_kernels, describe_architecture, read_weights
from ..scheduler import SchedulerConfig
from ..text.detokenizer import Vocabulary
from ..text.prompts import PromptEncoder
from .checkpoint import Checkpoint
from .description import describe_behaviour, read_config, read_rules, read_tokenizer
from .files import ModelFiles
from .sizing import choose_sizes


@dataclass(frozen=True)
class LoadedModel:
    name: str
    fingerprint: str
    options: LoadOptions
    runner: Runner
    scheduling: SchedulerConfig
    rules: RequestRules
    tokenizer: Any
    prompts: PromptEncoder
    vocabulary: Vocabulary


def load_model(
    source: str | os.PathLike[str], options: LoadOptions, check_cancelled: Callable[[], None]
) -> LoadedModel:
    """`check_cancelled` is called often, and raises to give up."""
    check_cancelled()
    files = ModelFiles(source, options.revision, options.trust_remote_code, check_cancelled)
    config = read_config(files, options.trust_remote_code)
    architecture = describe_architecture(files.name, config)
    tokenizer = read_tokenizer(files, options)
    size_up = partial(
        choose_sizes, options, architecture.usual_length, architecture.longest_length, architecture.bytes_per_token
    )
    # Sized once without the weights, so that a bad option is refused before a long download.
    rules = read_rules(files, config, tokenizer, size_up(weight_bytes=0).context_length)
    checkpoint = Checkpoint(files)
    weights = read_weights(checkpoint, architecture, options.dtype, check_cancelled)
    sizes = size_up(weight_bytes=weights.num_bytes)
    rules = dataclasses.replace(rules, context_length=sizes.context_length)
    capacity = sizes.num_blocks * options.block_size  # no step can have more tokens than the cache
    scheduling = SchedulerConfig(
        num_blocks=sizes.num_blocks,
        block_size=options.block_size,
        max_num_seqs=min(options.max_num_seqs, sizes.num_blocks),
        max_num_batched_tokens=min(options.max_num_batched_tokens, capacity),
        enable_prefix_caching=options.enable_prefix_caching,
    )
    compile_kernels(check_cancelled)
    return LoadedModel(
        name=files.name,
        fingerprint=checkpoint.fingerprint([*describe_behaviour(files, tokenizer, rules), options.dtype]),
        options=options,
        runner=FusedRunner(architecture, weights, scheduling, sizes.context_length, options.num_threads),
        scheduling=scheduling,
        rules=rules,
        tokenizer=tokenizer,
        prompts=PromptEncoder(tokenizer, sizes.context_length, sizes.how_to_lengthen),
        vocabulary=Vocabulary(tokenizer.backend_tokenizer, rules.eos_token_ids),
    )
