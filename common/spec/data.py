"""The `data` section: a job's sets of samples. The rest of pscluster takes its parts from here too."""

import re
from collections.abc import Iterator
from typing import Any, Self

from pydantic import Field, model_validator

from pscluster.common.errors import Key
from pscluster.common.spec.base import Section
from pscluster.common.spec.data_source import (
    BYTES,
    FILE_KEYS,
    IMAGE_KEYS,
    MAX_CLASSES,
    READING_KEYS,
    TESTING_KEYS,
    RemoteFile,
    SourceSpec,
    Text,
    height_and_width,
    implied_format,
)
from pscluster.common.spec.validate import Refusal

__all__ = ["BYTES", "FILE_KEYS", "MAX_CLASSES", "READING_KEYS", "height_and_width"]
"""These are not used here, but passed on."""

# A test set takes a group from the training set unless it sets a key of that group.
_INHERITED = (
    ("scale",),
    ("shape",),
    ("classes",),
    ("standardize", "standardise"),
    ("mean",),
    ("std",),
    ("crop",),
)
_INHERITED_IN_ONE_FORMAT = (
    ("columns", "ignore"),
    *((key,) for key in ("label", "categorical", "indexed", "records", *IMAGE_KEYS)),
    *((key,) for key in ("datasets", "window", "vocabulary")),
)
INHERITED_KEYS = frozenset(("format", "encoding")).union(*_INHERITED, *_INHERITED_IN_ONE_FORMAT)


def raw_sources(data: Any) -> Iterator[tuple[Key, dict[str, Any]]]:
    """Yields every source of a `data` section that is not validated yet, by its key within that section."""

    def sections(raw: Any) -> dict[str, Any]:
        return {k: v for k, v in raw.items() if isinstance(v, dict)} if isinstance(raw, dict) else {}

    sets: dict[Key, Any] = {(name,): raw for name, raw in sections(data).items() if name in ("train", "test")}
    sets |= {("tests", name): raw for name, raw in sections(sections(data).get("tests")).items()}
    for key, raw in sets.items():
        yield key, raw
        yield from (((*key, "extra", name), extra) for name, extra in sections(raw.get("extra")).items())


def set_key(phase: str) -> Key:
    """Returns where a phase's set is, within the `data` section."""
    return (phase,) if phase in ("train", "test") else ("tests", phase)


def _raw_format(raw: dict[str, Any]) -> Any:
    file = raw.get("path") or raw.get("inputs")
    name = file.get("url") if isinstance(file, dict) else file
    return raw.get("format") or implied_format(str(name[0] if isinstance(name, list) and name else name), raw)


def _following(train: Any, test: Any) -> Any:
    """Returns the raw test set with the keys that it takes from the training set.

    Otherwise a test set could be prepared differently by an oversight, and give wrong metrics silently.
    """
    if not (isinstance(train, dict) and isinstance(test, dict)):
        return test
    groups: list[tuple[str, ...]] = list(_INHERITED)
    if train.get("path") is not None and test.get("path") is not None:
        kind, own = _raw_format(train), _raw_format(test)
        if own is None and kind is not None and "format" not in test:
            test = {"format": kind, **test}
        if own in (None, kind or "csv"):
            groups += [*_INHERITED_IN_ONE_FORMAT, *([("encoding",)] if kind == "text" else [])]
    unset = [key for group in groups if not any(key in test for key in group) for key in group]
    test = {**{key: train[key] for key in unset if key in train}, **test}
    if isinstance(train.get("extra"), dict) and isinstance(test.get("extra"), dict):
        test["extra"] = {
            name: _following(train["extra"].get(name), raw) for name, raw in test["extra"].items()
        }
    return test


class DataSpec(Section):
    train: SourceSpec
    test: SourceSpec | None = None
    tests: dict[str, SourceSpec] | None = Field(None, max_length=64)
    """Further test sets, each a phase of that name."""
    holdout: float | None = Field(None, ge=0, lt=1)
    folder: Text | None = None
    """Holds copies of the files that would otherwise be downloaded."""
    local: bool = False
    """Each host trains on its own files, weighted by their size."""

    @property
    def sources(self) -> dict[str, SourceSpec]:
        """Returns each phase's set. A holdout is not among them, since it has no files of its own."""
        return {"train": self.train} | ({"test": self.test} if self.test else {}) | (self.tests or {})

    @property
    def files(self) -> dict[Key, str | RemoteFile]:
        """Returns every file and folder that a set names, by its key within this section."""
        found: dict[Key, str | RemoteFile] = {}
        for phase, source in self.sources.items():
            found |= {(*set_key(phase), key): file for key, file in source.files.items()}
            for name, extra in (source.extra or {}).items():
                found |= {(*set_key(phase), "extra", name, key): file for key, file in extra.files.items()}
        return found

    @property
    def is_tested(self) -> bool:
        return bool(self.test or self.tests or self.holdout)

    @model_validator(mode="before")
    @classmethod
    def _tests_follow_train(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        raw, train = dict(raw), raw.get("train")
        if "test" in raw:
            raw["test"] = _following(train, raw["test"])
        if isinstance(raw.get("tests"), dict):
            raw["tests"] = {name: _following(train, test) for name, test in raw["tests"].items()}
        return raw

    def _check_test(self, phase: str, test: SourceSpec) -> None:
        if test.standardize != self.train.standardize:
            problem = "the test set is standardised as the training set is; set this in data.train only"
            raise Refusal(problem, *set_key(phase), "standardize")
        if test.classes not in (None, self.train.classes):
            problem = "the test set has the training set's classes; list them in data.train only"
            raise Refusal(problem, *set_key(phase), "classes")
        if unknown := (test.indexed or {}).keys() - (self.train.indexed or {}).keys():
            problem = "indexes come from the training set; add this input to data.train.indexed"
            raise Refusal(problem, *set_key(phase), "indexed", min(unknown))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.test and self.holdout:
            raise Refusal("give a `test` set or a `holdout`, not both", "holdout")
        for name in self.tests or ():
            if name in ("train", "test") or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
                problem = "a set's name is a word of letters, digits, `_` and `-`, other than train and test"
                raise Refusal(problem, "tests", name)
        for phase, source in self.sources.items():
            self._check_test(phase, source)
        for key in TESTING_KEYS:
            if getattr(self.train, key):
                raise Refusal(
                    "this key is for test sets; training is set up in the `train` section", "train", key
                )
        if self.local and self.train.standardize:
            raise Refusal(
                "with data.local each host would standardise differently; use `scale`, or prepare the files",
                "train",
                "standardize",
            )
        if self.local and self.train.indexed:
            problem = "with data.local each host would number the values differently; use `categorical`"
            raise Refusal(problem, "train", "indexed")
        if self.folder and not any(isinstance(file, RemoteFile) for file in self.files.values()):
            raise Refusal(
                "this stands in for downloads, and the job has none; put the folder in each path", "folder"
            )
        return self
