"""The keys of one set of samples, and the format that they imply."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import Field, field_validator, model_validator

from pscluster.common.spec.base import Section
from pscluster.common.spec.validate import Refusal

MAX_CLASSES = 100_000
MAX_SIDE = 16_384
BYTES = "bytes"
"""The `encoding` of a text whose every byte is a character."""

Text = Annotated[str, Field(min_length=1, max_length=4096)]
Column = int | Text
Columns = Column | Annotated[list[Column], Field(min_length=1)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Size = Side | Annotated[list[Side], Field(min_length=2, max_length=2)]
Format = Literal["idx", "npy", "csv", "lmdb", "kvfile", "images", "hdf5", "text"]

FILE_KEYS = ("inputs", "labels", "path", "root", "vocabulary", "mean", "std")
NUMBER_OR_FILE = ("mean", "std")
TESTING_KEYS = ("samples", "batch", "every", "first")
_PREPARATION = ("shape", "mean", "std", "crop", "corner", "mirror")
IMAGE_KEYS = ("color", "resize", "antialias")
READING_KEYS = ("delimiter", "decimal", "header", "skip", "comments", "encoding")
"""These say how one file is written, and nothing about the samples in it."""
_KEYS_OF: dict[str, tuple[str, ...]] = {
    "idx": ("inputs", "labels", "color"),
    "npy": ("inputs", "labels", "color"),
    "csv": ("path", "label", "columns", "ignore", "categorical", "indexed", *READING_KEYS),
    "lmdb": ("path", "records", *IMAGE_KEYS),
    "kvfile": ("path", "records", *IMAGE_KEYS),
    "images": ("path", "root", *IMAGE_KEYS),
    "hdf5": ("path", "root", "datasets", "color"),
    "text": ("path", "window", "stride", "streams", "vocabulary", "encoding"),
}
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


class RemoteFile(Section):
    """A file to download. The checksum is that of the bytes as served."""

    url: Text | Annotated[list[Text], Field(min_length=1, max_length=16)]
    sha256: str | None = None
    md5: str | None = None

    @property
    def urls(self) -> list[str]:
        """Returns mirrors, in the order in which they are tried."""
        return [self.url] if isinstance(self.url, str) else self.url

    @property
    def name(self) -> str:
        return unquote(urlsplit(self.urls[0]).path).rsplit("/", 1)[-1]

    @model_validator(mode="after")
    def _check(self) -> Self:
        for url in self.urls:
            if not re.fullmatch(r"https?://[^/\s]\S*", url, re.IGNORECASE) or not _has_host(url):
                raise Refusal(f"expected an http:// or https:// address without spaces, not {url!r}", "url")
        if (self.sha256 is None) == (self.md5 is None):
            raise ValueError("a download needs one checksum, `sha256` or `md5`; `sha256sum FILE` prints it")
        for name, value, digits in (("sha256", self.sha256, 64), ("md5", self.md5, 32)):
            if value is not None and not re.fullmatch(f"[0-9a-fA-F]{{{digits}}}", value):
                raise Refusal(f"expected {digits} hexadecimal digits, not {value[:80]!r}", name)
        return self


def _has_host(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


DataFile = Text | RemoteFile
PerValue = float | Annotated[list[float], Field(min_length=1)] | DataFile


def implied_format(name: str, given: dict[str, Any]) -> str | None:
    """Returns what a file's name and the other keys of its set say about its format."""
    name = name.rstrip("/").rsplit("/", 1)[-1].lower()
    if re.search(r"\.np[yz](\.gz)?$", name):
        return "npy"
    if re.search(r"\.[ct]sv(\.gz)?$", name):
        return "csv"
    if given.get("path") is None:
        return "idx" if re.search(r"(ubyte|[.-]idx\d?(-\w+)?)(\.gz)?$", name) else None
    if given.get("label") is not None:
        return "csv"
    if given.get("window") is not None:
        return "text"
    if given.get("datasets") is not None or name.endswith((".h5", ".hdf5")):
        return "hdf5"
    if name.endswith(("lmdb", ".mdb")):
        return "lmdb"
    return "kvfile" if name.endswith((".bin", ".kvfile", "shard.dat")) else None


def height_and_width(size: int | list[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


class SourceSpec(Section):
    """One set of samples. It gives the net `data`, perhaps `label`, and perhaps further named inputs."""

    format: Format | None = None
    inputs: DataFile | None = None
    labels: DataFile | None = None
    path: DataFile | None = None
    root: Text | None = None
    """The folder that the names in a list of files are relative to; by default the list's own."""
    label: Columns | None = None
    columns: Columns | None = None
    ignore: Column | list[Column] | None = None
    categorical: dict[str, Columns] | None = None
    """Maps an input's name to columns whose cells become int64 keys."""
    indexed: dict[str, Columns] | None = None
    """As `categorical`, but the training set's values are numbered from 1, and any other value is 0."""
    datasets: dict[str, Text] | None = Field(None, min_length=1)
    """The HDF5 data set behind each input."""
    records: Literal["caffe", "singa"] | None = None
    color: Literal["rgb", "bgr", "gray"] | None = None
    resize: Size | None = None
    antialias: bool | None = None
    window: Count | None = None
    stride: Count | None = None
    streams: Count | None = None
    vocabulary: DataFile | None = None
    classes: list[Text] | None = Field(None, min_length=1, max_length=MAX_CLASSES)
    shape: list[Annotated[int, Field(ge=1)]] | None = Field(None, min_length=1, max_length=8)
    mean: PerValue | None = None
    std: PerValue | None = None
    scale: float = 1.0
    """The net gets (x - mean) / std * scale."""
    standardize: bool = False
    crop: Size | None = None
    corner: Literal["random", "centre", "top_left"] | None = None
    """By default, the crop is random in training and at the centre in a test."""
    mirror: bool | None = None
    start: int | None = Field(None, ge=0, lt=2**62)
    """The sample that comes first; those before it come last."""
    extra: dict[str, "SourceSpec"] | None = Field(None, max_length=64)
    """Further files, read row by row beside these.

    The one called NAME gives the inputs NAME and NAME_label.
    """
    samples: Count | None = None
    batch: Count | None = None
    every: Count | None = None
    first: Count | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    header: bool | None = None
    skip: int | None = Field(None, ge=0)
    comments: bool | None = None
    """Whether the rows that begin with # are comments. By default, those that could not be samples are."""
    encoding: str | None = None

    @property
    def files(self) -> dict[str, str | RemoteFile]:
        """Returns the files and folders that this set names, by key. Those under `extra` are left out."""
        return {key: file for key in FILE_KEYS if isinstance(file := getattr(self, key), str | RemoteFile)}

    @property
    def kind(self) -> str:
        """Returns the format of the main file."""
        return self.format_of(self.path or self.inputs or self.labels or "") or "csv"

    def format_of(self, file: str | RemoteFile) -> str | None:
        """Returns the stated format, or else the one that the keys and the file's name imply."""
        implied = implied_format(file if isinstance(file, str) else file.name, vars(self))
        return self.format or implied or (None if self.path is None else "csv")

    @model_validator(mode="before")
    @classmethod
    def _either_spelling(cls, raw: Any) -> Any:
        if not isinstance(raw, dict) or "standardise" not in raw:
            return raw
        if "standardize" in raw:
            raise Refusal("this is another spelling of `standardize`; keep one of them", "standardise")
        return {"standardize" if key == "standardise" else key: value for key, value in raw.items()}

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, given: str | None) -> str | None:
        if given is None:
            return None
        delimiter = _DELIMITER_NAMES.get(given.lower(), given)
        if len(delimiter) != 1 or delimiter in '"\r\n\0.-' or delimiter.isalnum():
            raise ValueError(f'expected one character such as ";", or `tab` or `space`, not {given[:20]!r}')
        return delimiter

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode("utf-8" if name in (None, BYTES) else str(name))
        except (LookupError, ValueError):
            raise ValueError(
                f"unknown encoding {name!r}; use a name such as utf-8, cp1252 or shift_jis"
            ) from None
        return name

    @field_validator("color", "corner", mode="before")
    @classmethod
    def _either_side_of_the_ocean(cls, raw: Any) -> Any:
        return {"grey": "gray", "center": "centre"}.get(raw, raw) if isinstance(raw, str) else raw

    @field_validator("categorical", "indexed", "datasets", mode="before")
    @classmethod
    def _named_after_themselves(cls, raw: Any) -> Any:
        items = [raw] if isinstance(raw, str | int) else raw
        if isinstance(items, list) and all(type(item) in (str, int) for item in items):
            return {item if isinstance(item, str) else f"column{item}": item for item in items}
        return raw

    @model_validator(mode="after")
    def _check(self) -> Self:
        main = {key: file for key, file in self.files.items() if key in ("inputs", "labels", "path")}
        if not main:
            raise ValueError("name the files: `inputs` and `labels` for idx and npy, or else `path`")
        for key, file in self.files.items():
            if isinstance(file, str) and re.match(r"\w+://", file):
                raise Refusal("write a download as {url: ADDRESS, sha256: CHECKSUM}, over http or https", key)
            if key in main and self.format_of(file) is None:
                raise Refusal(
                    "the file's name does not tell its format; add `format: idx` or `format: npy`", key
                )
        self._check_keys("csv" if "csv" in map(self.format_of, main.values()) else self.kind)
        self._check_names()
        self._check_preparation()
        if self.columns is not None and self.ignore:
            raise Refusal("give the `columns` to use or those to `ignore`, not both", "ignore")
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise Refusal("a class is listed twice", "classes")
        if self.classes and isinstance(self.label, list) and len(self.label) > 1:
            raise Refusal("class names need a single label column", "classes")
        return self

    def _check_keys(self, kind: str) -> None:
        own = _KEYS_OF[kind]
        for key in dict.fromkeys(key for keys in _KEYS_OF.values() for key in keys):
            if key not in own and getattr(self, key) is not None:
                taken = "" if self.format else "this is taken for "
                cure = "" if self.format else "; if it is something else, set `format`"
                listed = ", ".join(f"`{name}`" for name in own)
                raise Refusal(
                    f"this key is for another format; {taken}{kind}, whose keys are {listed}{cure}", key
                )
        for key in own[: 1 + (kind == "text")]:
            if getattr(self, key) is None:
                raise Refusal(f"this key is required for {kind} data", key)
        if kind != "text":
            if self.encoding == BYTES:
                raise Refusal("this encoding is for `format: text`; use a name such as cp1252", "encoding")
            return
        for key in (*_PREPARATION, "classes", "scale", "standardize"):
            if getattr(self, key) != SourceSpec.model_fields[key].default:
                raise Refusal("a text's characters reach the net as their numbers; remove this key", key)

    def _check_names(self) -> None:
        taken = set() if self.datasets else {"data", "label"}
        for key in ("datasets", "categorical", "indexed", "extra"):
            for name in getattr(self, key) or ():
                if (
                    not name
                    or name != name.strip()
                    or not name.isprintable()
                    or (key == "extra" and "." in name)
                ):
                    raise Refusal("an input's name must be a plain word", key, name)
                if name in taken - ({"label"} if key == "extra" else set()):
                    raise Refusal("another input has this name; write {NAME: ...} with a new one", key, name)
                taken.add(name)
        for name, source in (self.extra or {}).items():
            for key in ("extra", "start", "standardize", "classes", "indexed", "window", *TESTING_KEYS):
                if getattr(source, key):
                    raise Refusal("this key belongs to the set's main file", "extra", name, key)

    def _check_preparation(self) -> None:
        if self.scale == 0:
            raise Refusal("must not be 0: the inputs are multiplied by it", "scale")
        if self.std == 0 or (isinstance(self.std, list) and 0 in self.std):
            raise Refusal("must not be 0: the inputs are divided by it", "std")
        for key in NUMBER_OR_FILE:
            if self.standardize and getattr(self, key) is not None:
                raise Refusal("`standardize` works this out from the data; keep one of the two", key)
        if self.corner and not self.crop:
            raise Refusal("this places the `crop`, and there is none; add it, or remove this key", "corner")
        if self.antialias and not self.resize:
            raise Refusal("this is for `resize`, and there is none; add it, or remove this key", "antialias")
