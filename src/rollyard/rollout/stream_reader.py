"""The prompts of a stream, epoch after epoch, in an order that the seed gives again."""

import dataclasses
import itertools
import os
import threading
from collections import deque
from collections.abc import Collection, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import pyarrow as pa

from rollyard.errors import InputError
from rollyard.prompts import Layout, Preparer, read_rows
from rollyard.prompts.layout import Row
from rollyard.prompts.sources import check_source
from rollyard.rollout.staleness import Place
from rollyard.seeds import mix
from rollyard.types import Prompt

Draw = tuple[Place, int, Row]  # with its position in the input


class Reader:
    """`read` blocks, in any thread, and adds to `ready`. If it raises, the next call goes on from the same row."""

    def __init__(self, source: Any, layout: Layout, limit: int | None, epochs: int | None, shuffle: bool) -> None:
        self._source, self._layout, self._limit, self._epochs, self._shuffle = source, layout, limit, epochs, shuffle
        check_source(source)
        stored = isinstance(source, str | os.PathLike | Sized)
        self.in_any_thread = isinstance(source, str | os.PathLike | Sequence | pa.Table | pa.RecordBatch)
        self._once = isinstance(source, Iterator)
        if not (stored or limit) and (shuffle or (self._once and epochs != 1)):
            what = "shuffle" if shuffle else "more than one epoch"
            raise InputError(f"{what} needs prompts that end: pass a path, a table or a list, or set limit")
        self.ready: deque[tuple[Place, Prompt]] = deque()
        self.ended = False
        self.seek((0, 0), (), 0)
        self._lock = threading.Lock()
        self._kept: list[Row] | None = None
        self._left: Iterator[tuple[int, Row]] | None = None  # of an iterator that can be read only once

    def seek(self, cursor: Place, again: Collection[Place], seed: int) -> None:
        """Before the first read: give these earlier places again, and then all from the cursor on."""
        self._cursor, self._again, self._seed = cursor, set(again), seed
        self._drawn: deque[Draw] = deque()  # and not yet prepared
        self._prompts: Iterator[Prompt] | None = None

    def read(self, preparer: Preparer, count: int) -> None:
        """Until this many are ready."""
        with self._lock:
            try:
                self._prompts = self._prompts or preparer.numbered(self._rows())
                for prompt in itertools.islice(self._prompts, wanted := max(count - len(self.ready), 0)):
                    place = self._drawn.popleft()[0]
                    self.ready.append((place, dataclasses.replace(prompt, epoch=place[0])))
                    wanted -= 1
                self.ended |= wanted > 0
            except BaseException:
                self._prompts = None
                raise

    def _rows(self) -> Iterator[tuple[int, Row]]:
        for _, position, row in list(self._drawn):
            yield position, row
        for epoch in itertools.count(min([self._cursor, *self._again])[0]):
            if self._epochs is not None and epoch >= self._epochs:
                return
            index = -1
            for index, position, row in self._epoch(epoch):
                if (place := (epoch, index)) >= self._cursor or place in self._again:
                    self._again.discard(place)
                    self._cursor = max(self._cursor, (epoch, index + 1))
                    self._drawn.append((place, position, row))
                    yield position, row
            if index < 0:
                return

    def _epoch(self, epoch: int) -> Iterator[tuple[int, int, Row]]:
        if self._shuffle or (self._once and self._epochs != 1):
            if self._kept is None:
                self._kept = list(read_rows(self._source, self._layout, self._limit))
            order: np.ndarray = np.arange(len(self._kept), dtype=np.uint64)
            if self._shuffle:  # by a hash, since a library's generator may change between its releases
                order = np.argsort(_scrambled(order, mix(self._seed, epoch)), kind="stable")
            return ((index, int(position), self._kept[position]) for index, position in enumerate(order))
        if self._left is None or not self._once:
            self._left = enumerate(read_rows(self._source, self._layout, self._limit))
        return ((position, position, row) for position, row in self._left)


def _scrambled(values: np.ndarray, key: int) -> np.ndarray:
    values = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray(values ^ values >> np.uint64(31))
