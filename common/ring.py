"""The storage of a replay: rows in a ring, which are saved in chunks, so that a save writes only what is new."""

import math
import os
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import psutil
import torch
from torch import Tensor

from common import UserError

CHUNK_BYTES = 64 * 2**20  # bounds the extra memory that saving and loading take
SMALLER = "lower --buffer-size"

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]  # the shape and type of a row's entry in each column


def require_memory(nbytes: int, device: torch.device, fix: str = SMALLER) -> None:
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if nbytes > free:
        raise UserError(f"the data needs {nbytes / 1e9:.1f} GB, but {device} has {free / 1e9:.1f} GB free: {fix}")


def send(value: Any, device: torch.device) -> Any:
    """Moves a tensor, or a dict or named tuple of them. A copy to a GPU joins its queue, instead of waiting for it."""
    if isinstance(value, dict):
        return {key: send(part, device) for key, part in value.items()}
    if isinstance(value, tuple):
        return type(value)(*(send(part, device) for part in value))
    if device.type == "cuda" and value.is_cpu:
        return value.pin_memory().to(device, non_blocking=True)
    return value.to(device)


def put(column: Tensor, slot: int, value: Tensor | np.ndarray | float) -> None:
    if column.is_cpu and not isinstance(value, Tensor):
        column.numpy()[slot] = value  # a fraction of the cost of torch's indexing
    elif isinstance(value, Tensor | np.ndarray):
        column[slot] = send(torch.as_tensor(value).to(column.dtype), column.device)
    else:
        column[slot].fill_(value)  # assigning one number would copy it from the host, and wait


def chunk_path(folder: Path, start: int, stop: int) -> Path:
    return folder / f"rows-{start:09d}-{stop:09d}.npz"


class Ring:
    """Rows are numbered from the start of the run, and row `i` lies in slot `i % capacity` of each column."""

    def __init__(self, capacity: int, layout: Layout, device: torch.device | str, fix: str = SMALLER) -> None:
        """`fix` is the advice if the rows do not fit."""
        self.capacity = capacity
        self.device = torch.device(device)
        self.nbytes = capacity * sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
        require_memory(self.nbytes, self.device, fix)
        self.columns = {
            name: torch.empty(capacity, *shape, dtype=dtype, device=device) for name, (shape, dtype) in layout.items()
        }
        self.num_rows = 0
        self.chunks: list[tuple[int, int]] = []  # the row ranges of the latest save
        self.older_chunks: list[tuple[int, int]] = []  # and of the one before

    @property
    def oldest(self) -> int:
        return max(0, self.num_rows - self.capacity)

    def write(self, **row: Any) -> None:
        for name, value in row.items():
            put(self.columns[name], self.num_rows % self.capacity, value)
        self.num_rows += 1

    def read(self, name: str, rows: Tensor) -> Tensor:
        column, slots = self.columns[name], rows % self.capacity
        if column.ndim == 1:
            return column[slots]
        # index_select copies whole rows; indexing with [] goes byte by byte.
        return column.index_select(0, slots.flatten()).view(*rows.shape, *column.shape[1:])

    def save(self, folder: Path) -> dict[str, Any]:
        """Writes the rows added since the last save. Returns what `load` needs, for the checkpoint to hold."""
        folder.mkdir(parents=True, exist_ok=True)
        chunks = [(start, stop) for start, stop in self.chunks if stop > self.oldest]
        rows_per_chunk = max(1, CHUNK_BYTES * self.capacity // self.nbytes)
        for start in range(chunks[-1][1] if chunks else self.oldest, self.num_rows, rows_per_chunk):
            stop = min(start + rows_per_chunk, self.num_rows)
            rows = torch.arange(start, stop, device=self.device)
            # No checkpoint names this file until it is whole, so it needs no temporary name.
            with chunk_path(folder, start, stop).open("wb") as file:
                np.savez(file, allow_pickle=False, **{name: self.read(name, rows).cpu() for name in self.columns})
                file.flush()
                os.fsync(file.fileno())
            chunks.append((start, stop))
        self.older_chunks = self.chunks
        self.chunks = chunks
        return dict(chunks=chunks)

    def prune(self, folder: Path) -> None:
        """Deletes the chunks that neither of the last two saves needs. Call it once the checkpoint is in place."""
        needed = {chunk_path(folder, *chunk) for chunk in self.chunks + self.older_chunks}
        for path in set(folder.glob("rows-*.npz")) - needed:
            path.unlink()

    def load(self, folder: Path, saved: dict[str, Any]) -> None:
        """Raises OSError if a chunk is missing or damaged."""
        self.chunks = list(saved["chunks"])
        self.num_rows = self.chunks[-1][1] if self.chunks else 0
        for start, stop in self.chunks:  # in order, so that newer rows overwrite those that had left the ring
            slots = torch.arange(start, stop, device=self.device) % self.capacity
            path = chunk_path(folder, start, stop)
            try:
                with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                    for name, column in self.columns.items():
                        column[slots] = torch.from_numpy(arrays[name]).to(column)
            except (BadZipFile, EOFError, KeyError, ValueError) as error:
                raise OSError(f"{path} is damaged ({error})") from error
