"""Reads run directories, for the report and benchmarks/collect.py."""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

from solorl_tools.scripts import SCORE, SCORES


def find_runs(folders: list[Path]) -> list[Path]:
    """Each run directory in or below the folders, once."""
    if missing := [folder for folder in folders if not folder.is_dir()]:
        sys.exit(f"error: {missing[0]} is not a folder: give run directories, or folders that hold them")
    found = {path.parent.resolve(): path.parent for folder in folders for path in folder.rglob("args.json")}
    return sorted(found.values())


def text_hash(path: Path) -> str:
    """A short one, whatever the file's line endings."""
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:7]


def code_version(run_dir: Path) -> str | None:
    """A short hash of the script that started the run, if the run has that record."""
    path = run_dir / "script.py"
    return text_hash(path) if path.is_file() else None


def chosen_flags(run_dir: Path) -> dict[str, Any]:
    """Those that were given when the run started, if it has that record."""
    try:
        return {**json.loads((run_dir / "chosen.json").read_bytes())}
    except (OSError, ValueError, TypeError):
        return {}


def read_records(run_dir: Path) -> list[dict[str, Any]]:
    """The whole lines of metrics.jsonl. Raises ValueError if one of them is damaged."""
    log, records = run_dir / "metrics.jsonl", []
    lines = log.read_bytes().split(b"\n")[:-1] if log.exists() else []  # what follows the last newline is half-written
    for number, line in enumerate(lines, start=1):
        try:
            records.append(record := json.loads(line))
            float(record["step"]), float(record["seconds"])
        except (ValueError, TypeError, KeyError):
            raise ValueError(f"line {number} of {log} is damaged") from None
    return records


def has_finished(settings: dict[str, Any], records: list[dict[str, Any]]) -> bool:
    """Whether the last evaluation came at the step budget, at --target-return, or after all of bsuite's episodes."""
    if not (evaluations := [record for record in records if SCORES & record.keys()]):
        return False
    last, target = evaluations[-1], settings.get("target_return")
    reached_target = target is not None and last[SCORE] >= target
    return last["step"] >= settings["total_timesteps"] or reached_target or last.get("bsuite/partial") == 0
