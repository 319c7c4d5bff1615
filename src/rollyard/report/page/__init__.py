"""The report as one HTML file. Its policy lets only its own script run, and lets it fetch nothing."""

import base64
import gzip
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import msgspec

from rollyard.chat import Chat
from rollyard.report.digest import digest
from rollyard.report.run import Run
from rollyard.report.trajectories import trajectories

TOKENS = 2_000_000  # whose text is in a page, at about 5 bytes each


def render(runs: Sequence[Run], chats: Sequence[Chat | None]) -> str:
    home = files(__name__)
    script = "\n".join((home / name).read_text("utf-8") for name in ("dom.js", "charts.js", "viewer.js", "main.js"))
    hashed = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    digests = list(map(digest, runs))
    if len({run.path.name for run in runs}) < len(runs):
        digests = [each | {"name": str(run.path)} for each, run in zip(digests, runs, strict=True)]
    data = [_packed("digests", digests)]
    data += [_packed(f"samples-{i}", trajectories(*pair)) for i, pair in enumerate(zip(runs, chats, strict=True))]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{hashed}'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>rollyard report</title>
<style>{(home / "style.css").read_text("utf-8")}</style>
<main><noscript>This report needs JavaScript.</noscript></main>
{"".join(data)}
<script>{script}</script>
</html>
"""


def _packed(name: str, content: Any) -> str:
    """As base64, in which no text of a model's or a user's can be markup."""
    data = base64.b64encode(gzip.compress(msgspec.json.encode(content), 6, mtime=0)).decode()
    return f'<script type="application/gzip" id="{name}">{data}</script>\n'
