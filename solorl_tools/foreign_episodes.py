"""Reads the episodes of DreamerV2, V-D4RL, DreamerV3, DrQ-v2 and ExORL, and gives them in our layout."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import UserError
from solorl_tasks.episodes import (
    NEXT_OBSERVATION,
    EpisodeFile,
    Rows,
    agreed,
    checksum_of,
    episode_bytes,
    last_files,
    noted_settings,
)
from solorl_tasks.files import find_archives

DREAMER_V3_NAME = re.compile(r"\d{8}T\d{6}\w*-(?P<own>\w+)-(?P<successor>\w+)-\d+")
END_FLAG = re.compile(r"dones?|terminals?|terminated|terminations?|truncated|truncations?|timeouts?")
NOT_A_SENSOR = re.compile(
    rf"action|reward|discount|physics|image|stepid|about|is_.*|log.*|clip_.*|.*/.*|{END_FLAG.pattern}"
)
EMBEDDINGS = "clip_video"  # GenRL's, which are kept

Columns = dict[str, Tensor]
Relabel = Callable[[EpisodeFile], Tensor]


def chunk_ids(file: EpisodeFile) -> tuple[str, ...]:
    """Its own id, and that of the file that continues it. Only DreamerV3's names tell them."""
    name = DREAMER_V3_NAME.fullmatch(file.path.stem) if file.is_chunk else None
    return name.groups() if name else (str(file.path), "")


def ordered_files(folder: Path) -> list[EpisodeFile]:
    """In natural order, but with each DreamerV3 chunk followed by its successor."""
    # A chunk that was saved twice sorts longest last.
    files = {chunk_ids(file)[0]: file for file in map(EpisodeFile, find_archives(folder))}
    successors = {chunk_ids(file)[1] for file in files.values()}
    ordered = []
    for own_id in sorted(files, key=lambda own_id: own_id in successors):
        while own_id in files:
            ordered.append(files.pop(own_id))
            own_id = chunk_ids(ordered[-1])[1]
    return ordered


def require_observation_rows(file: EpisodeFile) -> None:
    """In a table of transitions, a row's action follows its observation, and `done` may be a time limit."""
    if file.rows < 2 and not file.is_chunk:
        raise UserError(f"{file.path} is too short to hold a step: remove it")
    marks_ends = file.headers.keys() & {"is_terminal", "discount"}
    for key in file.headers:
        if NEXT_OBSERVATION.fullmatch(key) or (END_FLAG.fullmatch(key) and not marks_ends):
            raise UserError(
                f"{file.path} has {key}, so it seems to list transitions: store each observation once, with the "
                "action and the reward that led to it, and mark episodes with is_first and is_terminal"
            )


def frame_shape(file: EpisodeFile, key: str) -> tuple[int, ...]:
    """The height and width of RGB frames, which may be channels-last, or channels-first and stacked."""
    shape = file.row_shape(key)
    if not file.header(key).is_image or (shape[2] != 3 and (shape[0] % 3 or shape[0] > shape[2])):
        raise UserError(f"{file.path}: {key} is {file.header(key).dtype} {shape}, but frames must be uint8 RGB")
    return shape[:2] if shape[2] == 3 else shape[1:]


def newest_frames(file: EpisodeFile, key: str) -> Tensor:
    """[rows, 3, H, W]"""
    parts = file.byte_slices(key)
    return torch.cat([part.permute(0, 3, 1, 2) if part.shape[3] == 3 else part[:, -3:].clone() for part in parts])


class Source:
    """The files below a folder, and which of their arrays make an observation.

    With `pixels` None, that is the main one. `sensors` are the arrays of a state, or those beside the frames.
    """

    def __init__(self, folder: Path, pixels: bool | None = None, sensors: Sequence[str] = (), limit: int = 0) -> None:
        self.files = last_files(ordered_files(folder), limit)
        for file in self.files:
            require_observation_rows(file)
        self.first = self.files[0]
        self.clips_actions = False  # to -1 to 1; otherwise a larger one is refused
        self.checksum = checksum_of([file.checksum for file in self.files])
        self.about = noted_settings(self.files)
        main = self.first.headers.get("observation")
        if pixels is None:
            pixels = main.is_image if main else "image" in self.first.headers
        has_main = main is not None and main.is_image == pixels
        if pixels:
            self.frame_key = "observation" if has_main else "image"
            self.vector_keys = list(sensors) or (["vector"] if self.about and "vector" in self.first.headers else [])
            if self.frame_key not in self.first.headers:
                raise UserError(f"{self.first.path} holds no frames: try --encoder-type state")
            agreed(self.files, "frames of", lambda file: frame_shape(file, self.frame_key))
        else:
            self.frame_key = ""
            self.vector_keys = ["observation"] if has_main else list(sensors) or self.every_sensor()
        if missing := [key for key in self.vector_keys if key not in self.first.headers]:
            raise UserError(f"{self.first.path} has no {missing[0]}: give --sensors some of {self.every_sensor()}")
        agreed(self.files, "states of", lambda file: [math.prod(file.row_shape(key)) for key in self.vector_keys])
        agreed(self.files, "integer actions:", lambda file: file.has_numbered_actions)
        agreed(self.files, "actions of size", lambda file: math.prod(file.row_shape("action")))

    def every_sensor(self) -> list[str]:
        headers = self.first.headers
        found = [key for key, header in headers.items() if header.shape[:1] == (self.first.rows,)]
        found = [key for key in found if headers[key].dtype.kind == "f" and not NOT_A_SENSOR.fullmatch(key)]
        if not found:
            raise UserError(f"{self.first.path} holds no states: try --encoder-type pixel, without --sensors")
        return sorted(found)

    def columns(self, file: EpisodeFile, relabel: Relabel | None) -> Columns:
        """A file's arrays under our names. The action is still in the row where the file has it."""
        columns = dict(image=newest_frames(file, self.frame_key)) if self.frame_key else {}
        if self.vector_keys:
            columns["vector"] = torch.cat([file.floats(key) for key in self.vector_keys], 1)
        if file.has_numbered_actions:
            columns["action"] = file.floats("action").long()
        elif file.is_chunk:  # DreamerV3 stores its draws before clipping
            columns["action"] = file.floats("action").clamp(-1, 1)
        else:
            columns["action"] = file.actions(size=0, clip=self.clips_actions)
        columns["reward"] = relabel(file) if relabel else file.scalars("reward")
        for key in ("is_first", "is_terminal"):
            columns[key] = file.scalars(key) != 0 if key in file.headers else torch.zeros(file.rows, dtype=torch.bool)
        if "is_terminal" not in file.headers and "discount" in file.headers:
            columns["is_terminal"] = file.scalars("discount") == 0
        return columns | ({EMBEDDINGS: file.floats(EMBEDDINGS)} if EMBEDDINGS in file.headers else {})

    def episodes(self, relabel: Relabel | None) -> Iterator[list[Columns]]:
        """The pieces of each new file: one whole file, or the parts of chunks that make an episode."""
        pieces: list[Columns] = []
        last_action = torch.zeros(1, math.prod(self.first.row_shape("action")))
        successor_id = None
        for file in self.files:
            columns = self.columns(file, relabel)
            columns["is_first"][0] |= chunk_ids(file)[0] != successor_id
            successor_id = chunk_ids(file)[1]
            cuts = {0, file.rows}
            if file.is_chunk:  # DreamerV3 stores the action taken after each observation
                action = columns["action"]
                columns["action"] = torch.cat([last_action.to(action), action[:-1]])
                last_action = action[-1:]
                cuts |= set(columns["is_first"].nonzero()[:, 0].tolist())
            for start, stop in pairwise(sorted(cuts)):
                if pieces and columns["is_first"][start]:
                    yield pieces
                    pieces = []
                pieces.append({key: column[start:stop] for key, column in columns.items()})
        yield pieces

    def converted(self, about: dict[str, Any], relabel: Relabel | None = None) -> Iterator[tuple[str, bytes]]:
        """The name and the content of each file in our layout."""
        for number, pieces in enumerate(self.episodes(relabel)):
            columns = {key: torch.cat([piece[key] for piece in pieces]) for key in pieces[0]}
            obs: Columns = {key: columns.pop(key).contiguous() for key in ("image", "vector") if key in columns}
            is_first = columns.pop("is_first")
            action = columns.pop("action") * ~is_first[:, None]
            rows = Rows(
                obs, action, columns.pop("reward") * ~is_first, is_first, columns.pop("is_terminal") & ~is_first
            )
            yield f"{number:06d}.npz", episode_bytes(rows, about, **columns)
