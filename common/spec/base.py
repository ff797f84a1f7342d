"""The base class of every section of a job."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """A section of a job file. It is immutable, and refuses unknown keys, infinities and NaN."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
