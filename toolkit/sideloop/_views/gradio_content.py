"""What a Gradio message holds, as the parts that a handle takes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gradio.utils import get_upload_folder, is_in_or_equal, is_static_file

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.text.messages import content_of
from sideloop_engine.vision.images import ImageReader


def read_parts(content: Any) -> list[dict[str, Any]]:
    """Pages send lists of parts, gradio_client sends bare strings, and multimodal boxes send {"text", "files"}."""
    if isinstance(content, str | None):
        return [{"type": "text", "text": content}] if content else []
    if isinstance(content, list):
        return [part for item in content for part in read_parts(item)]
    if is_file(content):
        return [_image_part(content.get("file", content))]
    if isinstance(content, Mapping) and isinstance(content.get("text"), str):
        return [*map(_image_part, content.get("files") or ()), *read_parts(content["text"])]
    raise InvalidRequestError("A message holds a component, and a model reads only text and images.")


def is_file(content: Any) -> bool:
    return isinstance(content, Mapping) and ("file" in content or "path" in content)


def is_upload(path: Any) -> bool:
    is_local = isinstance(path, str) and "://" not in path
    return is_local and (is_in_or_equal(path, get_upload_folder()) or is_static_file(path))


def _image_part(file: Any) -> dict[str, Any]:
    path = file.get("path") if isinstance(file, Mapping) else file
    if not is_upload(path):
        raise InvalidRequestError("A message holds a file that was not uploaded to this page.")
    return {"type": "image", "path": path}


def read_content(content: Any) -> Any:
    return content_of(read_parts(content))


def decode_history(messages: list[dict[str, Any]], reader: ImageReader) -> None:
    """Decode a history's images, and leave out any that was refused when it was sent, or is too old for the limits."""
    for message in reversed(messages):
        if not isinstance(message["content"], str):
            parts, message["content"] = message["content"], []
            for part in parts:
                with suppress(InvalidRequestError):
                    is_image = part["type"] == "image"
                    message["content"].append(
                        {"type": "image", "image": reader.read("", part["path"])} if is_image else part
                    )
