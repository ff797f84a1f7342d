"""A data file that is given by its address and its checksum."""

import re
from typing import Annotated, Self
from urllib.parse import unquote, urlsplit

from pydantic import Field, model_validator

from pscluster.common.spec.base import Section
from pscluster.common.spec.validate import Refusal

Text = Annotated[str, Field(min_length=1, max_length=4096)]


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
