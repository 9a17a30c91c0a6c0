"""From a file's bytes, a PIL image or an array to the pixels that a person would see."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import InvalidRequestError
from .picture import Picture

# Not all that Pillow knows: for some, such as EPS, it would start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")

CheckSize = Callable[[int, int], None]  # raises, before any pixel is decoded


def from_file(name: str, file: IO[bytes], check_size: CheckSize) -> Picture:
    Image.init()
    formats = [known for known in _FORMATS if known in Image.OPEN]
    try:
        with _open(file, formats) as image:
            return from_pil(name, image, check_size)
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise InvalidRequestError(
            f"{name} is damaged, or is not an image in one of these formats: {', '.join(formats)}, HEIC."
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InvalidRequestError(f"{name} has too many pixels. Scale it down. {error}") from None
    except Exception as error:
        raise _damaged(name, error) from None


def _open(file: IO[bytes], formats: list[str]) -> Image.Image:
    file = file if getattr(file, "seekable", bool)() else io.BytesIO(file.read())
    with contextlib.suppress(UnidentifiedImageError):
        return Image.open(file, formats=formats)
    import pillow_heif  # not registered with Pillow, which would change what the user's own `Image.open` takes

    file.seek(0)
    if not pillow_heif.is_supported(file):
        raise UnidentifiedImageError
    return pillow_heif.HeifImageFile(file)  # type: ignore[no-untyped-call]


def from_pil(name: str, image: Image.Image, check_size: CheckSize) -> Picture:
    check_size(*image.size)
    try:
        image.load()
        with contextlib.suppress(Exception):  # damaged metadata does not spoil the pixels
            image = ImageOps.exif_transpose(image)
        image = _to_rgb(image)
        return Picture(image.size, image.tobytes())
    except Exception as error:
        raise _damaged(name, error) from None


def _damaged(name: str, error: Exception) -> InvalidRequestError:
    return InvalidRequestError(f"{name} cannot be decoded, and may be damaged or cut short: {error}.")


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.asarray(image, np.float32)
        full = 65535 if image.mode.startswith("I;16") else next((n for n in (1, 255) if values.max() <= n), 65535)
        image = Image.fromarray((values * (255 / full)).round().clip(0, 255).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(Exception):  # without the profile, the colours are only a little off
            from PIL import ImageCms

            screen = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def from_array(name: str, given: Any, check_size: CheckSize) -> Picture:
    if hasattr(given, "detach"):
        given = given.detach().cpu()
        given = given.float() if given.is_floating_point() else given
    array = np.asarray(given)
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.dtype.kind not in "buif" or array.shape[2:] not in ((), (1,), (3,), (4,)) or array.ndim < 2:
        raise InvalidRequestError(
            f"{name} is an array of {array.dtype} with the shape {tuple(given.shape)}. An image has numbers for "
            "height and width, with any 1, 3 or 4 channels first or last."
        )
    check_size(array.shape[1], array.shape[0])
    if array.dtype != np.uint8:
        low, high = array.min(), array.max()
        is_fraction = array.dtype.kind in "bf" and high <= 1.001
        full = 1 if is_fraction else 65535 if array.dtype == np.uint16 and high > 255 else 255
        if not -0.001 <= low <= high <= full + 0.001:
            raise InvalidRequestError(
                f"{name} has values from {low:g} to {high:g}. Pass pixels from 0 to 255, or from 0.0 to 1.0, "
                "before any normalizing."
            )
        array = (array.astype(np.float32) * (255 / full)).round().astype(np.uint8)
    image = _to_rgb(Image.fromarray(np.ascontiguousarray(array[..., 0] if array.shape[2:] == (1,) else array)))
    return Picture(image.size, image.tobytes())
