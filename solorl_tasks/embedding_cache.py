"""Keeps each episode's embeddings in a file, named by checksums of the encoder and of the episode."""

import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common import UserError
from solorl_tasks.encoders import Encoder, Space, same_space
from solorl_tasks.episodes import EpisodeFile

BATCH = 8  # frames that are embedded at once


class EmbeddingCache:
    """For one frame in `every`."""

    def __init__(self, folder: Path, space: Space, every: int) -> None:
        self.folder = folder
        self.space = space
        self.every = every
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise UserError(f"cannot write embeddings to {folder}: give another --cache-dir")

    def embeddings(self, file: EpisodeFile, encoder: Callable[[], Encoder]) -> Tensor:
        """[rows, E], with zeros for the frames between. The encoder is loaded only if they are not there yet."""
        path = self.folder / f"{self.space.encoder_id:08x}-{self.every}-{file.checksum:08x}-{file.path.stem}.npy"
        embeddings = torch.zeros(file.rows, self.space.width, dtype=torch.float16)
        embedded = embeddings[:: self.every]
        with suppress(OSError, EOFError, ValueError, RuntimeError):  # missing or damaged
            embedded[:] = torch.from_numpy(np.load(path, allow_pickle=False))
            return embeddings
        same_space({"this run's embeddings": self.space, "those of --encoder": encoder().space})
        frames = islice((frame for part in file.frames(encoder().size) for frame in part), 0, None, self.every)
        for rows in embedded.split(BATCH):
            rows.copy_(encoder().embed_frames(torch.stack(list(islice(frames, len(rows))))))
        # Under a name of its own first, since another run may be embedding the same file.
        with (own := path.with_suffix(f".{secrets.token_hex(4)}.partial")).open("wb") as output:
            np.save(output, embedded.numpy())
            output.flush()
            os.fsync(output.fileno())
        own.replace(path)
        return embeddings
