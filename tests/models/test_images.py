import io
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, features

import tarry as ty
from tarry.models.files import locate
from tarry.models.images import Preprocessor, read_image

COLOUR = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
GREY = COLOUR[..., 0]


def reread(folder, image, name, **options):
    image.save(folder / name, **options)
    return np.asarray(read_image(str(folder / name), name))


def preprocessor(folder, channels=3, **options):
    (folder / "config.json").write_text("{}")
    (folder / "preprocessor_config.json").write_text(json.dumps(options))
    return Preprocessor.read(locate(folder), channels)


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("grey.PNG", GREY),
        ("deep.png", GREY * np.uint16(257)),
        ("deep.pgm", GREY * np.uint16(257)),
        ("deep.tif", (GREY * np.uint16(257)).astype(">u2")),
        ("float.tif", GREY / np.float32(255)),
    ],
)
def test_grey_at_any_depth(tmp_path, name, levels):
    np.testing.assert_array_equal(
        reread(tmp_path, Image.fromarray(levels), name), np.dstack([GREY] * 3)
    )


@pytest.mark.parametrize(("mode", "name"), [("P", "a.gif"), ("P", "a.png"), ("CMYK", "a.tif")])
def test_palettes_and_inks(tmp_path, mode, name):
    image = Image.fromarray(COLOUR)
    image = image.quantize() if mode == "P" else image.convert(mode)
    np.testing.assert_array_equal(reread(tmp_path, image, name), COLOUR)


def test_what_is_transparent_is_white(tmp_path):
    rgba = Image.fromarray(np.array([[[9, 9, 9, 0], [0, 0, 255, 102], [1, 2, 3, 255]]], np.uint8))
    assert reread(tmp_path, rgba, "a.png").tolist() == [[[255] * 3, [153, 153, 255], [1, 2, 3]]]
    for levels in np.array([[0, 9]], np.uint8), np.array([[0, 9 * 257]], np.uint16):
        found = reread(tmp_path, Image.fromarray(levels), "a.png", transparency=0)
        assert found.tolist() == [[[255] * 3, [9] * 3]]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(6, -1), (3, 2), (8, 1)])
def test_exif_orientation(tmp_path, name, orientation, turns):
    image, exif = Image.fromarray(COLOUR), Image.Exif()
    exif[0x0112] = orientation
    stored = reread(tmp_path, image, name)
    np.testing.assert_array_equal(reread(tmp_path, image, name, exif=exif), np.rot90(stored, turns))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_a_mistyped_tag_does_not_stop_a_photo_from_being_turned(tmp_path, name):
    orientation = struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_as_text = struct.pack(">HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    image = Image.fromarray(COLOUR)
    stored = reread(tmp_path, image, name)
    np.testing.assert_array_equal(reread(tmp_path, image, name, exif=exif), np.rot90(stored, -1))


def test_files_that_cannot_be_read(tmp_path):
    Image.fromarray(COLOUR).save(tmp_path / "whole.png")
    whole = (tmp_path / "whole.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 100_000, 100_000) + whole[24:29]
    huge = whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]
    for content, message in [
        (b"", "is not an image"),
        (b"<html>Not found</html>", "is not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not an image"),
        (whole[:100], "cannot read photo: .*truncated"),
        (huge, "more than 178,956,970 pixels"),
    ]:
        (tmp_path / "a.png").write_bytes(content)
        with pytest.raises(ty.FileError, match=message):
            read_image(str(tmp_path / "a.png"), "photo")
    for path, message in (tmp_path / "none.png", "No such file"), (tmp_path, "Is a directory"):
        with pytest.raises(ty.FileError, match=message):
            read_image(str(path), "photo")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "GIF"])
def test_a_damaged_file_is_read_or_refused_by_name(kind):
    if kind == "AVIF" and "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow has no AVIF codec")
    whole = io.BytesIO()
    Image.fromarray(COLOUR).save(whole, kind)
    refusals = []
    for place in range(0, whole.tell(), 7):
        damaged = bytearray(whole.getvalue())
        damaged[place] ^= 1
        try:
            assert read_image(io.BytesIO(damaged), "photo").mode == "RGB"
        except ty.FileError as error:
            refusals.append(error.message)
    assert refusals and all("photo" in message for message in refusals)


def test_the_middle_is_cut_out_scaled_and_normalised(tmp_path):
    steps = preprocessor(tmp_path, size=3, crop_pct=0.5, image_mean=[0, 0.5, 1], image_std=0.25)
    wanted = (COLOUR[1:4, 3:6] / 255 - [0, 0.5, 1]) / 0.25
    found = steps.pixels(Image.fromarray(COLOUR))
    np.testing.assert_allclose(found, wanted.transpose(2, 0, 1), atol=1e-6)


@pytest.mark.parametrize("size", [(1, 1), (1, 1_000_000), (1_000_000, 2)])
def test_tiny_and_very_thin_images(tmp_path, size):
    found = preprocessor(tmp_path, 1, size=224).pixels(Image.new("L", size, 255))
    np.testing.assert_array_equal(found, np.ones((1, 224, 224)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_processor_type": "CLIPImageProcessor"}, "does not implement image_processor_type"),
        ({"do_center_crop": True}, "does not implement do_center_crop"),
        ({"size": 10**6}, "from 1 to 4096"),
        ({"size": 224, "crop_pct": 1e-9}, "crop_pct should be"),
        ({"image_std": [1, 0, 1]}, "a positive number, or a list of 3"),
        ({"resample": "bicubic"}, "one of Pillow's filters"),
    ],
)
def test_bad_settings(tmp_path, options, message):
    with pytest.raises(ty.ModelError, match=message):
        preprocessor(tmp_path, **options)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ConvNext", {"size": 224, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.2] * 3}),
        ("ConvNext", {"size": {"shortest_edge": 33}, "crop_pct": 0.9, "resample": 2}),
        ("ConvNext", {"do_normalize": False}),
        ("ViT", {"size": {"height": 20, "width": 30}, "do_rescale": False}),
        ("ViT", {"do_resize": False, "rescale_factor": 0.01}),
    ],
)
def test_against_transformers(tmp_path, kind, options):
    theirs = getattr(pytest.importorskip("transformers"), f"{kind}ImageProcessorPil")(**options)
    ours = preprocessor(tmp_path, image_processor_type=f"{kind}ImageProcessor", **options)
    for size in (480, 640), (333, 101), (7, 5), (256, 256), (20, 700):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
        wanted = theirs(image, return_tensors="np")["pixel_values"][0]
        # Resizing only the middle of a thin image can round a level the other way.
        levels = 2 * ours.scale / ours.deviation.min() if size == (20, 700) else 0
        np.testing.assert_allclose(ours.pixels(image), wanted, atol=1e-5 + levels)
