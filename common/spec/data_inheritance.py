"""Which keys a test set takes from the training set, before either is validated."""

from typing import Any

from pscluster.common.spec.data_source import IMAGE_KEYS, implied_format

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


def _raw_format(raw: dict[str, Any]) -> Any:
    file = raw.get("path") or raw.get("inputs")
    name = file.get("url") if isinstance(file, dict) else file
    return raw.get("format") or implied_format(str(name[0] if isinstance(name, list) and name else name), raw)


def following(train: Any, test: Any) -> Any:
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
            name: following(train["extra"].get(name), raw) for name, raw in test["extra"].items()
        }
    return test
