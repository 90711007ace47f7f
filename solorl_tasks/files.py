"""Finds a user's data files."""

import os
import re
from pathlib import Path

from common import UserError


def is_replay_chunk(path: Path) -> bool:
    """A run directory may hold episodes, and beside them its replay."""
    in_replay = path.name.startswith("rows-") and "replay" in path.parts[-3:-1]
    return in_replay or bool(re.fullmatch(r"rows-\d{9,}-\d{9,}\.npz", path.name))


def files_below(folder: Path, endings: tuple[str, ...]) -> list[Path]:
    """Every file with one of these endings, in natural order."""
    # Hidden files are left by archivers and notebooks.
    paths, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (place := os.path.realpath(parent)) in seen:  # a second link to it
            folders.clear()
            continue
        seen.add(place)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths += [Path(parent, name) for name in names if name.lower().endswith(endings) and not name.startswith(".")]
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), str(path)))


def find_archives(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder: give one that holds .npz episodes")
    if not (paths := [path for path in files_below(folder, (".npz",)) if not is_replay_chunk(path)]):
        raise UserError(f"{folder} holds no .npz episodes: give a folder that does")
    return paths
