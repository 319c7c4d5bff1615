"""The report as one HTML file. Its content security policy runs only its own script, and allows no requests."""

import base64
import gzip
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import msgspec

from rollyard.chat import Chat
from rollyard.report.overview import overview
from rollyard.report.run import RunData
from rollyard.report.trajectories import trajectories

MAX_TOKENS = 2_000_000  # tokens whose text a page holds, at about 5 bytes each


def render(runs: Sequence[RunData], chats: Sequence[Chat | None]) -> str:
    assets = files(__name__)
    script = "\n".join((assets / name).read_text("utf-8") for name in ("dom.js", "charts.js", "viewer.js", "main.js"))
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    overviews = list(map(overview, runs))
    if len({run.path.name for run in runs}) < len(runs):
        overviews = [each | {"name": str(run.path)} for each, run in zip(overviews, runs, strict=True)]
    data = [_data_element("overviews", overviews)]
    data += [_data_element(f"samples-{i}", trajectories(*pair)) for i, pair in enumerate(zip(runs, chats, strict=True))]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{script_hash}'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>rollyard report</title>
<style>{(assets / "style.css").read_text("utf-8")}</style>
<main><noscript>This report needs JavaScript.</noscript></main>
{"".join(data)}
<script>{script}</script>
</html>
"""


def _data_element(name: str, content: Any) -> str:
    """Embed data as gzipped JSON in base64, so that no text from a model or a user can be read as markup."""
    data = base64.b64encode(gzip.compress(msgspec.json.encode(content), 6, mtime=0)).decode()
    return f'<script type="application/gzip" id="{name}">{data}</script>\n'
