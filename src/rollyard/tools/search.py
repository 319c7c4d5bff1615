"""This module retrieves passages from a Search-R1 server, or from a BM25 index of a corpus file."""

import os
from typing import Any

import msgspec

from rollyard.chat.calls import Tag
from rollyard.errors import InputError, ServiceError, check_positive, require
from rollyard.process.http import ServiceClient, is_url
from rollyard.process.tasks import in_thread
from rollyard.prompts.layout import Layout, plain
from rollyard.prompts.sources import input_files, read_rows
from rollyard.tools.base import Episode, Tool, ToolError, ToolResult, one_string_schema
from rollyard.types import ToolCall

MAX_QUERIES = 16


def _passage(document: Any) -> str | None:
    """Return a document as its title on one line and then its text, or None if it has no text."""
    if not isinstance(document, dict):
        return document if isinstance(document, str) else None
    fields = {str(key).strip().lower(): value for key, value in document.items()}
    if isinstance(fields.get("contents"), str):
        return str(fields["contents"])
    return f"{fields.get('title') or ''}\n{fields['text']}" if isinstance(fields.get("text"), str) else None


class _RetrieveResponse(msgspec.Struct):
    result: list[list[Any]]


class _Bm25Index:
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
                where = f"line {row.line}" if row.line else f"row {position}"
                raise InputError(f"{corpus}, {where}: {error}") from None
            self._passages.append(passage)
        tokenized = self._tokenize(self._passages, ids=True)
        if not any(tokenized.vocab):
            raise InputError(f"{corpus} has no words to search")
        self._index = bm25s.BM25()
        self._index.index(tokenized, show_progress=False)

    def _tokenize(self, texts: list[str], ids: bool = False) -> Any:
        return self._bm25s.tokenize(texts, token_pattern=r"\w+", stopwords="en", return_ids=ids, show_progress=False)

    def search(self, queries: list[str], topk: int) -> list[list[str]]:
        """Return the best passages for each query, without those that share no word with it."""
        topk = min(topk, len(self._passages))
        results = []
        for words in self._tokenize(queries):
            known = [word for word in words if word and word in self._index.vocab_dict]
            rows, scores = self._index.retrieve([known], k=topk, show_progress=False) if known else ([[]], [[]])
            results.append([self._passages[row] for row, score in zip(rows[0], scores[0], strict=True) if score > 0])
        return results


class Search(Tool):
    """This tool searches `source`, which is a corpus file or the URL of a server with a `/retrieve` route."""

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
        self._client = ServiceClient(self._source, "/retrieve") if is_url(self._source) else None
        self._index: _Bm25Index | None = None
        defaults = {"concurrency": 128 if self._client else 4}
        super().__init__([one_string_schema(name, description, "query", "What to look for.")], **(defaults | limits))
        check_positive("topk", topk, whole=True)
        if not self._client:
            input_files(self._source)  # it raises now if the corpus is missing

    async def open(self) -> None:
        if not (self._client or self._index):
            self._index = await in_thread(lambda: _Bm25Index(self._source))

    async def call(self, call: ToolCall, episode: Episode) -> ToolResult:
        given = next((call.arguments[key] for key in ("query", "query_list", "queries") if key in call.arguments), None)
        queries: list[Any] = given if isinstance(given, list) else [given]
        are_text = all(isinstance(query, str) and query.strip() for query in queries)
        if not (are_text and 0 < len(queries) <= MAX_QUERIES):
            raise ToolError(f"it needs a query as a string, or a list of up to {MAX_QUERIES}")
        results = await self._retrieve(queries)
        pages = []
        for passages in results:
            titled = (passage.split("\n", 1) if "\n" in passage else ("", passage) for passage in passages)
            lines = [f"Doc {rank}(Title: {title}) {text}" for rank, (title, text) in enumerate(titled, 1)]
            pages.append("\n".join(lines) or "Nothing was found.")
        return ToolResult("\n---\n".join(pages), info={"hits": sum(map(len, results))})

    async def _retrieve(self, queries: list[str]) -> list[list[str]]:
        if index := self._index:
            return await in_thread(lambda: index.search(queries, self._topk))
        assert self._client
        body = {"queries": queries, "topk": self._topk, "return_scores": True}  # Search-R1's server fails without it
        rows = (await self._client.post(body, _RetrieveResponse)).result
        results = [[_passage(h.get("document", h) if isinstance(h, dict) else h) for h in hits] for hits in rows]
        if len(results) != len(queries) or any(None in passages for passages in results):
            raise ServiceError(f"{self._client.name} did not give a list of documents with text for each query")
        return results  # type: ignore[return-value]

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    def tags(self) -> dict[str, Tag]:
        return {"search": Tag(self.schemas[0]["function"]["name"], "query", "information")}
