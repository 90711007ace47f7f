"""Keeps pearl.py's buffers on disk in chunks, so that a save writes only the rows that are new."""

import os
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch

from common.ring import chunk_path

Chunk = tuple[list[int], list[int]]  # for each task, the number of its first row in a file, and one past its last


def path_of(folder: Path, chunk: Chunk) -> Path:
    return chunk_path(folder, *map(sum, chunk))


class TaskChunks:
    """Saves and loads a script's `TaskBuffers`, for its checkpoints."""

    def __init__(self, buffers: Any) -> None:
        self.buffers = buffers
        self.chunks: list[Chunk] = []  # those of the latest save
        self.older_chunks: list[Chunk] = []  # and of the one before

    def is_needed(self, chunk: Chunk) -> bool:
        start, stop = map(torch.tensor, chunk)
        return bool((stop > start.maximum(self.buffers.oldest)).any())

    def save(self, folder: Path) -> dict[str, Any]:
        """Returns what `load` needs, for the checkpoint to hold."""
        buffers = self.buffers
        folder.mkdir(parents=True, exist_ok=True)
        start = buffers.oldest.maximum(torch.tensor(self.chunks[-1][1])) if self.chunks else buffers.oldest
        chunks = list(filter(self.is_needed, self.chunks))
        if (start < buffers.added).any():
            chunks.append((start.tolist(), buffers.added.tolist()))
            tasks, slots, _ = buffers.locate(start, buffers.added)
            # No checkpoint names this file until it is whole, so it needs no temporary name.
            with path_of(folder, chunks[-1]).open("wb") as file:
                np.savez(file, allow_pickle=False, rows=buffers.rows[tasks, slots].cpu())
                file.flush()
                os.fsync(file.fileno())
        self.older_chunks = self.chunks
        self.chunks = chunks
        return dict(chunks=chunks, added=buffers.added.tolist(), cleared=buffers.cleared.tolist())

    def prune(self, folder: Path) -> None:
        """Deletes the chunks that neither of the last two saves needs. Call it once the checkpoint is in place."""
        needed = {path_of(folder, chunk) for chunk in self.chunks + self.older_chunks}
        for path in set(folder.glob("rows-*.npz")) - needed:
            path.unlink()

    def load(self, folder: Path, saved: dict[str, Any]) -> None:
        """Raises OSError if a chunk is missing or damaged."""
        self.chunks = list(saved["chunks"])
        self.buffers.added = torch.tensor(saved["added"])
        self.buffers.cleared = torch.tensor(saved["cleared"])
        self.buffers.resize()
        for chunk in self.chunks:
            path = path_of(folder, chunk)
            try:
                with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                    self.buffers.put(*map(torch.tensor, chunk), torch.from_numpy(arrays["rows"]))
            except (BadZipFile, EOFError, KeyError, ValueError) as error:
                raise OSError(f"{path} is damaged ({error})") from error
