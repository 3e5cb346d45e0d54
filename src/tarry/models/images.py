"""From a photo to a model's input, as the model's preprocessor_config.json says."""

from __future__ import annotations

import math
import re
import warnings
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tarry as ty
from tarry.models.config import Config
from tarry.models.files import ModelFiles, models_extra

if TYPE_CHECKING:
    from PIL.Image import Image

# Not all that Pillow knows: it hands PostScript, for one, to another program.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")
MAX_SIDE = 4096
# From this size on, ConvNeXt's processor squeezes the whole image in and crops nothing.
SQUEEZED_FROM = 384
# Of an image that is more times longer than wide, only the part that is kept is resized.
MOST_ASPECT = 16
BILINEAR, BICUBIC = 2, 3


def read_image(file: str | IO[bytes], name: str, channels: int = 3) -> Image:
    """The picture as a viewer shows it: upright, on white, and in 8-bit colour or grey."""
    with models_extra():
        from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        # Pillow warns of large photos and odd metadata, neither of which stops it.
        with warnings.catch_warnings(action="ignore"):
            Image.init()
            with Image.open(
                file, formats=[each for each in FORMATS if each in Image.OPEN]
            ) as image:
                # Once the tags are read their source is dropped, or Pillow would write them back
                # and fail on any that a camera gave the wrong type.
                image.load()
                image.getexif()
                image.info.pop("exif", None)
                ImageOps.exif_transpose(image, in_place=True)
                return _on_white(_in_8_bits(image)).convert("RGB" if channels == 3 else "L")
    except UnidentifiedImageError:
        raise ty.FileError(
            f"{name} is not an image that Tarry reads: those are {', '.join(FORMATS)}"
        ) from None
    except Image.DecompressionBombError:
        raise ty.FileError(
            f"{name} has more than {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels, which could "
            "exhaust memory: scale it down"
        ) from None
    except (OSError, ValueError, TypeError, SyntaxError, EOFError, RuntimeError) as error:
        raise ty.FileError(
            f"cannot read {name}: {getattr(error, 'strerror', None) or error}"
        ) from None


def _in_8_bits(image: Image) -> Image:
    """Pillow's own conversion would clip deep greys to white, where they need scaling."""
    from PIL import Image

    if image.mode[0] not in "IF":
        return image
    levels, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not (levels.min() >= 0 and levels.max() <= white):
        raise ValueError(f"its levels do not lie between 0 and {white}")
    grey = np.rint(levels * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _on_white(image: Image) -> Image:
    from PIL import Image

    if not image.has_transparency_data:
        return image
    page, picture = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(picture, mask=picture)
    return page


class Preprocessor(NamedTuple):
    """The steps of transformers' image processors for ConvNeXt, which ResNets use, and for ViT."""

    size: tuple[int, int] | None
    """The width and height that the model is given, or None for the image's own."""
    shorter_side: int | None
    """What an image is resized to before `size` is cut from its middle. None squeezes it in."""
    resample: int
    scale: float
    mean: NDArray[np.float32]
    deviation: NDArray[np.float32]

    @staticmethod
    def read(files: ModelFiles, channels: int) -> Preprocessor:
        if channels not in (1, 3):
            raise ty.ModelError(f"{files.name} takes {channels} channels, and a photo has 1 or 3")
        config = Config.read(files.require("preprocessor_config.json"))
        config.assume(do_center_crop=False, do_pad=False)
        key = (
            "image_processor_type" if "image_processor_type" in config else "feature_extractor_type"
        )
        kind = re.fullmatch(
            r"(ConvNext|ViT)(FeatureExtractor|ImageProcessor(Fast|Pil)?)",
            config.text(key, "ConvNextImageProcessor"),
        )
        if kind is None:
            raise config.unimplemented(key, "it has ConvNextImageProcessor, ViTImageProcessor")
        crops = kind[1] == "ConvNext"
        resample = config.get("resample", BICUBIC if crops else BILINEAR)
        if type(resample) is not int or not 0 <= resample <= 5:
            raise config.invalid("resample", "the number of one of Pillow's filters, 0 to 5")
        size, shorter_side = (
            _geometry(config, crops) if config.flag("do_resize", True) else (None, None)
        )
        scale = config.number("rescale_factor", 1 / 255) if config.flag("do_rescale", True) else 1.0
        mean, deviation = np.zeros(1, np.float32), np.ones(1, np.float32)
        if config.flag("do_normalize", True):
            mean = _per_channel(config, "image_mean", channels, above=-math.inf)
            deviation = _per_channel(config, "image_std", channels, above=0)
        return Preprocessor(size, shorter_side, resample, scale, mean, deviation)

    def pixels(self, image: Image) -> NDArray[np.float32]:
        """`(channels, height, width)`."""
        levels = np.atleast_3d(np.asarray(self._fitted(image)))
        values = ((levels * self.scale).astype(np.float32) - self.mean) / self.deviation
        return np.ascontiguousarray(np.moveaxis(values, -1, 0))

    def _fitted(self, image: Image) -> Image:
        if self.size is None:
            return image
        if self.shorter_side is None:
            return image.resize(self.size, self.resample)
        width, height = (int(self.shorter_side * side / min(image.size)) for side in image.size)
        left, top = (width - self.size[0]) // 2, (height - self.size[1]) // 2
        box = left, top, left + self.size[0], top + self.size[1]
        if max(width, height) <= MOST_ASPECT * self.shorter_side:
            return image.resize((width, height), self.resample).crop(box)
        across, down = image.width / width, image.height / height
        source = box[0] * across, box[1] * down, box[2] * across, box[3] * down
        return image.resize(self.size, self.resample, source)


def _geometry(config: Config, crops: bool) -> tuple[tuple[int, int], int | None]:
    if not isinstance(config.get("size"), dict):
        width = height = config.size("size", SQUEEZED_FROM if crops else 224, MAX_SIDE)
    else:
        keys = ("shortest_edge",) * 2 if crops else ("width", "height")
        width, height = (config.section("size").size(key, limit=MAX_SIDE) for key in keys)
    if not crops or width >= SQUEEZED_FROM:
        return (width, height), None
    share = config.number("crop_pct", 224 / 256)
    if not width / MAX_SIDE <= share <= 1:
        raise config.invalid("crop_pct", f"from {width / MAX_SIDE:.2g} to 1")
    return (width, height), int(width / share)


def _per_channel(config: Config, key: str, channels: int, above: float) -> NDArray[np.float32]:
    given: Any = config.get(key, 0.5)
    values = given if isinstance(given, list) else [given] * channels
    if len(values) != channels or not all(
        type(each) in (int, float) and above < each < math.inf for each in values
    ):
        kind = "positive number" if above == 0 else "number"
        raise config.invalid(key, f"a {kind}, or a list of {channels}")
    return np.array(values, np.float32)
