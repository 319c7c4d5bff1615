"""Which weights the pool should have, and which weights sampled each token."""

import dataclasses
import os
import secrets
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rollyard.engines.base import Info, Output

Stamp = tuple[tuple[str, int, int], ...]
FIRST_LABELS = (None, "default")  # what engines call the weights that they start with


def stamp(folder: str) -> Stamp | None:
    """Changes when the files do. None for a folder that cannot be seen from here."""
    try:
        files = [entry for entry in os.scandir(folder) if entry.is_file()]
        return tuple(sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files))
    except OSError:
        return None


@dataclass(frozen=True, slots=True, eq=False)
class Release:
    """One set of weights. Requests under its salt share no cache with those of any other, in this run or an earlier."""

    version: int
    label: str | None
    salt: str | None
    folder: str | None  # from which a replica can still load it
    stamp: Stamp | None = None

    @classmethod
    def new(cls, version: int, folder: str | None) -> "Release":
        return cls(version, str(version), secrets.token_hex(8), folder, stamp(folder) if folder else None)


class Mark(NamedTuple):
    """From this token of a request on, its replica had these weights."""

    start: int
    label: str | None
    version: int


class Versions:
    """Until our first update, others may change the weights, and each new label is one version more.

    After it, a label that we did not set shows a restart.
    """

    def __init__(self) -> None:
        self.current = Release(0, None, None, None)
        self.managed = False
        self._labels: dict[str, int] = {}

    @property
    def latest_label(self) -> str | None:
        return next(reversed(self._labels), None)

    @property
    def version(self) -> int:
        return self.current.version if self.managed else max(len(self._labels) - 1, 0)

    def begin(self, info: Info) -> None:
        self._number(info.weights)
        if info.weights in FIRST_LABELS:
            folder = info.models[0] if info.models else None
            self.current = Release(0, info.weights, None, folder, stamp(folder) if folder else None)
        else:  # an earlier run has updated it, and its cache may be from before that
            self.current = Release(0, info.weights, secrets.token_hex(8), None)

    def publish(self, release: Release) -> None:
        self.current, self.managed = release, True

    def renumbered(self, version: int) -> Release | None:
        """For a resumed run whose engines still hold that version."""
        if self.managed or self.latest_label != str(version):
            return None
        self.publish(dataclasses.replace(self.current, version=version, label=self.latest_label))
        return self.current

    def is_current(self, label: str | None) -> bool:
        return label == (self.current.label if self.managed else self.latest_label) or label is None

    def mark(self, release: Release | None, label: str | None) -> Mark:
        """For a request that starts now, on a replica with this release and this label."""
        if self.managed and release:
            return Mark(0, release.label, release.version)
        return Mark(0, label, self._number(label))

    def of(self, out: Output, marks: Sequence[Mark]) -> bytes | None:
        """An int32 for each token, or None if other weights than ours made some.

        An engine names its spans only at a request's end. Without those, the marks that the updates left stand.
        """
        known, spans = {mark.label: mark.version for mark in marks}, [(mark.start, mark.version) for mark in marks]
        if out.tokens and self.managed and any(label not in known for _, label in out.versions):
            return None
        if out.tokens and out.versions and (out.finish or len(marks) == 1):
            spans = [(at, known[label] if label in known else self._number(label)) for at, label in out.versions]
        versions, ends = array("i"), [*(start for start, _ in spans[1:]), len(out.tokens)]
        for (_, version), end in zip(spans, ends, strict=True):
            versions += array("i", [version]) * (min(end, len(out.tokens)) - len(versions))
        return versions.tobytes()

    def _number(self, label: str | None) -> int:
        return 0 if label is None else self._labels.setdefault(label, len(self._labels))
