import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pscluster.worker.data.formats.resize import resize
from tests.worker.data.conftest import everything, objection, picture, pixels, sets_of

X = pixels(3, 3, 8, 6)
NAMES = ["cat/a b.png", "cat/more/é.PNG", "dog/1.png"]


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def pets(**options):
    for name, x in zip(NAMES, X, strict=True):
        save(f"pets/{name}", picture(x))
    return {"format": "images", "path": "pets", **options}


def listed(text, **options):
    save("list.txt", text)
    return pets(**{"path": "list.txt", "root": "pets", **options})


def test_a_folder_of_classes():
    for junk in ("pets/.DS_Store", "pets/cat/._a.png", "pets/dog/Thumbs.db", "pets/README"):
        save(junk, "junk")
    save("held/dog/x.png", picture(X[0]))
    sets = sets_of(pets(color="bgr"), test={"path": "held"})
    np.testing.assert_array_equal(everything(sets["train"]), X[:, ::-1])
    np.testing.assert_array_equal(everything(sets["test"]), X[:1, ::-1])
    assert [everything(data, "label").ravel().tolist() for data in sets.values()] == [[0, 0, 1], [1]]
    assert list(sets_of(pets(path="pets/dog"))["train"].forms) == ["data"]


CLEAN = "".join(f"{name} {label}\n" for label, name in enumerate(NAMES))
SAVED = {
    "clean": CLEAN,
    "windows": CLEAN.replace("\n", "\r\n").replace("/", "\\").encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace("G ", "G\t").encode("utf-16"),
    "commas and quotes": "".join(f'"{name}",{label}\n' for label, name in enumerate(NAMES)),
    "blank lines": "# pets\n\n" + CLEAN.replace("\n", "  \n\n").strip(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_list_as_people_save_it(form):
    data = sets_of(listed(SAVED[form]))["train"]
    np.testing.assert_array_equal(everything(data), X)
    assert everything(data, "label").ravel().tolist() == [0, 1, 2]


def test_a_list_has_the_bytes_of_the_names():
    source = listed(CLEAN.encode("cp1252"))
    assert "save the list as UTF-8" in objection(source)
    for name in NAMES:
        os.rename(f"pets/{name}", f"pets/{name}".encode("cp1252"))
    np.testing.assert_array_equal(everything(sets_of(source)["train"]), X)


def test_two_class_folders_do_not_merge_into_one():
    for name in (b"caf\xe9", b"caf\xe8"):
        save(f"drinks/{os.fsdecode(name)}/a.png", picture(X[0]))
    assert "is not UTF-8; rename the folder" in objection({"format": "images", "path": "drinks"})


@pytest.mark.parametrize("size", [[16, 23], [90, 70]])
@pytest.mark.parametrize("color", ["bgr", "gray"])
def test_images_are_what_opencv_gives_caffe(size, color):
    cv2 = pytest.importorskip("cv2")
    turned = Image.Exif()
    turned[0x0112] = 6
    x = pixels(3, 40, 56)
    smooth = cv2.resize(X[0].transpose(1, 2, 0) // 2 + 64, (56, 40)).transpose(2, 0, 1)
    files = [
        picture(x),
        picture(x[:1]),
        picture(x[:1].astype("u2") * 257),
        picture(smooth, "JPEG", exif=turned),
    ]
    expected = []
    for number, content in enumerate(files):
        save(f"all/{number}.png", content)
        image = cv2.imread(f"all/{number}.png", int(color == "bgr"))
        expected.append(np.atleast_3d(cv2.resize(image, size[::-1])).transpose(2, 0, 1))
    data = sets_of({"format": "images", "path": "all", "color": color, "resize": size})["train"]
    np.testing.assert_allclose(everything(data), expected, atol=2)


def test_resizing_is_opencvs_to_the_bit():
    cv2, random = pytest.importorskip("cv2"), np.random.default_rng(0)
    for height, width, *size in [(8, 12, 4, 6), *random.integers(1, 70, (40, 4)).tolist()]:
        x = random.integers(0, 256, (height, width, 3), np.uint8)
        assert np.array_equal(resize(x, *size), cv2.resize(x, size[::-1])), (height, width, size)


def bomb():
    header = b"IHDR" + struct.pack(">IIBBBBB", 9000, 9000, 8, 2, 0, 0, 0)
    content = picture(X[0])
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def also(name, content, **options):
    save(name, content)
    return pets(**options)


BAD = {
    "list.txt:2: pets/cat/less/é.PNG does not exist": lambda: listed(CLEAN.replace("more", "less")),
    "list.txt:3: expected a file's name and a whole number": lambda: listed(CLEAN.replace(" 2", " dog")),
    "not a list of files": lambda: listed(picture(X[0])),
    "holds no images": lambda: listed("\n"),
    "pets/x.png has no class": lambda: also("pets/x.png", picture(X[0])),
    "x.png has more than 67,108,864 pixels": lambda: also("pets/dog/x.png", bomb()),
    "x.png is truncated": lambda: also("pets/dog/x.png", picture(X[0])[:-60]),
    "x.jpg is not an image": lambda: also("pets/dog/x.jpg", "<html>"),
    "set `resize` or `crop`": lambda: also("pets/dog/x.png", picture(X[0, :, :5])),
    "pets/dog is not one of the training set's classes": lambda: pets(classes=["cat", "dogs"]),
    "set `format` to images": lambda: pets(format=None),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_images_are_refused(message):
    assert message in objection(BAD[message]())


def test_a_replaced_image_is_noticed():
    sets_of(source := pets())
    save("pets/dog/1.png", "gone")
    assert "1.png is not an image" in objection(source)
