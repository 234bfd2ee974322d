"""The benchmark's JSON: a list of entries for each part, and the `runs` that measured them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


class Results:
    """One run's view of the file. A part that it measures replaces that part; the rest stay."""

    def __init__(self, path: Path, provenance: dict[str, Any]) -> None:
        self._path = path
        self._content = json.loads(path.read_text()) if path.exists() else {"runs": []}
        self._run = provenance | {"parts": []}
        if "runs" not in self._content:
            raise ValueError(f'{path} has no "runs" to add to; name another file')
        for run in self._content["runs"]:
            if run["card"] != provenance["card"]:
                raise ValueError(
                    f"{path} holds figures from {run['card']}, not {provenance['card']}; "
                    "name another file"
                )

    def record(self, part: str, entry: dict[str, Any]) -> None:
        """Add an entry and write the file, so that an interrupted run keeps what it measured."""
        if part not in self._run["parts"]:
            earlier = [run for run in self._content["runs"] if run is not self._run]
            for run in earlier:
                run["parts"] = [name for name in run["parts"] if name != part]
            self._run["parts"].append(part)
            self._content["runs"] = [*(run for run in earlier if run["parts"]), self._run]
            self._content[part] = []
        self._content[part].append(entry)
        self._path.write_text(json.dumps(self._content, indent=1) + "\n")
