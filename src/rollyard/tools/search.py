"""Finds passages: in a Search-R1 retrieval server, or in a BM25 index of a corpus file."""

import os
from typing import Any

import msgspec

from rollyard.chat.calls import Tag
from rollyard.errors import InputError, ServiceError, require
from rollyard.process.http_client import ServiceClient, is_url
from rollyard.process.limits import check_positive
from rollyard.process.usercode import in_thread
from rollyard.prompts.layout import Layout, plain
from rollyard.prompts.sources import input_files, read_rows
from rollyard.tools.base import Episode, Tool, ToolError, ToolResult, schema_for
from rollyard.types import ToolCall

MOST_QUERIES = 16


def _passage(document: Any) -> str | None:
    """A title on the first line, and then the text."""
    if not isinstance(document, dict):
        return document if isinstance(document, str) else None
    cells = {str(key).strip().lower(): value for key, value in document.items()}
    if isinstance(cells.get("contents"), str):
        return str(cells["contents"])
    return f"{cells.get('title') or ''}\n{cells['text']}" if isinstance(cells.get("text"), str) else None


class _Found(msgspec.Struct):
    result: list[list[Any]]


class _Index:
    def __init__(self, corpus: str) -> None:
        self._bm25s = bm25s = require("bm25s", "Searching a corpus", "search")
        self._passages: list[str] = []
        for position, row in enumerate(read_rows(corpus, Layout(prompt_column="text"))):
            try:
                if isinstance(row.value, InputError):
                    raise row.value
                if (passage := _passage(plain(row.value))) is None:
                    raise InputError("a document needs `contents`, or `text` with an optional `title`")
            except InputError as error:
                raise InputError(
                    f"{corpus}, {f'line {row.line}' if row.line else f'row {position}'}: {error}"
                ) from None
            self._passages.append(passage)
        words = self._words(self._passages, ids=True)
        if not any(words.vocab):
            raise InputError(f"{corpus} has no words to search")
        self._index = bm25s.BM25()
        self._index.index(words, show_progress=False)

    def _words(self, texts: list[str], ids: bool = False) -> Any:
        return self._bm25s.tokenize(texts, token_pattern=r"\w+", stopwords="en", return_ids=ids, show_progress=False)

    def search(self, queries: list[str], count: int) -> list[list[str]]:
        """A passage that shares no word with the query is no hit."""
        found = []
        for words in self._words(queries):
            known = [word for word in words if word and word in self._index.vocab_dict]
            most = min(count, len(self._passages))
            rows, scores = self._index.retrieve([known], k=most, show_progress=False) if known else ([[]], [[]])
            found.append([self._passages[row] for row, score in zip(rows[0], scores[0], strict=True) if score > 0])
        return found


class Search(Tool):
    """`source` is a corpus file, or the URL of a server with `/retrieve`."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        topk: int = 3,
        name: str = "search",
        description: str = "Search the documents, and return the passages that match best.",
        **limits: Any,
    ) -> None:
        self._source, self._topk = os.fspath(source), topk
        self._service = ServiceClient(self._source, "/retrieve") if is_url(self._source) else None
        self._index: _Index | None = None
        defaults = {"concurrency": 128 if self._service else 4}
        super().__init__([schema_for(name, description, "query", "What to look for.")], **(defaults | limits))
        check_positive("topk", topk, whole=True)
        if not self._service:
            input_files(self._source)

    async def open(self) -> None:
        if not (self._service or self._index):
            self._index = await in_thread(lambda: _Index(self._source))

    async def call(self, call: ToolCall, episode: Episode) -> ToolResult:
        asked = next((call.arguments[key] for key in ("query", "query_list", "queries") if key in call.arguments), None)
        queries: list[Any] = asked if isinstance(asked, list) else [asked]
        if not (
            0 < len(queries) <= MOST_QUERIES and all(isinstance(query, str) and query.strip() for query in queries)
        ):
            raise ToolError(f"it needs a query as a string, or a list of up to {MOST_QUERIES}")
        found = await self._find(queries)
        pages = []
        for passages in found:
            split = (passage.partition("\n") if "\n" in passage else ("", "", passage) for passage in passages)
            lines = [f"Doc {rank}(Title: {title}) {text}" for rank, (title, _, text) in enumerate(split, 1)]
            pages.append("\n".join(lines) or "Nothing was found.")
        return ToolResult("\n---\n".join(pages), info={"hits": sum(map(len, found))})

    async def _find(self, queries: list[str]) -> list[list[str]]:
        if index := self._index:
            return await in_thread(lambda: index.search(queries, self._topk))
        assert self._service
        # Without scores, Search-R1's own server fails.
        reply = await self._service.post({"queries": queries, "topk": self._topk, "return_scores": True}, _Found)
        found = [[_passage(h.get("document", h) if isinstance(h, dict) else h) for h in hits] for hits in reply.result]
        if len(found) != len(queries) or any(None in passages for passages in found):
            raise ServiceError(f"{self._service.name} did not give a list of documents with text for each query")
        return found  # type: ignore[return-value]

    async def close(self) -> None:
        if self._service:
            await self._service.close()

    def tags(self) -> dict[str, Tag]:
        return {"search": Tag(self.schemas[0]["function"]["name"], "query", "information")}
