"""What a load learns of a model through transformers, as plain data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..checkpoints.embeddings import Sketch
from ..checkpoints.tensors import Readable
from ..serving.request import RequestRules
from ..system.deferred import Deferred
from ..text.tokenizer import ChatTokenizer
from ..vision.layout import ImageMarks
from .sizing import Placement

if TYPE_CHECKING:
    from ..modules.snapshot import Snapshot
    from ..vision.tower import Tower

DEFINITION = "tokenizer.json"


class Identity(NamedTuple):
    """How stored batches and adapters know a model. A live one has only a config."""

    config: dict[str, Any]
    weights: str  # a digest of their files
    code: str  # a digest of the model's own, if that is run
    image_processor: list[Any]  # its stored settings, and the user's
    embeddings: dict[str, Sketch]


class Vision(NamedTuple):
    marks: ImageMarks | None
    refusal: str | None  # why it takes no images
    required: bool  # otherwise a tower changes nothing for a prompt without images


class Profile(NamedTuple):
    """What every load ends up knowing."""

    rules: RequestRules  # its context length is that of the load that made it
    identity: Identity
    vision: Vision
    outline: list[object]  # a few sizes, for telling whether other weights are of this model
    probe_tokens: list[int]


class TowerFiles(NamedTuple):
    configs: dict[str, dict[str, Any]]  # by filename
    tensors: dict[str, tuple[str, NDArray[Any]]]  # each with its dtype


class Summary(NamedTuple):
    """With the packed weights, this stands in for the model's files."""

    profile: Profile
    chat_template: str | dict[str, str] | None
    special_tokens: dict[str, str]
    response_template: Any
    tokenizer_files: dict[str, NDArray[np.uint8]]  # as `save_pretrained` writes them
    tokenizer_name: str
    config: dict[str, Any]
    tensors: dict[str, Readable]  # their shapes alone
    tower: TowerFiles | None
    gpu_support: str | None  # "cuda" or "hip", if this build of torch has either


class OpenedModel(NamedTuple):
    """From the files or from the cache."""

    profile: Profile
    placement: Placement
    tokenizer: ChatTokenizer
    users_tokenizer: Deferred[Any]  # transformers'
    snapshot: Deferred[Snapshot]
    tower: Deferred[Tower] | None
