"""Episodes on disk: our .npz files, and those of GenRL, DreamerV2, DreamerV3, DrQ-v2, ExORL and V-D4RL.

Whatever the layout, row t of what is read holds an observation with the action and the reward that led to it.
Bad data raises a ValueError that names the file and the cause.
"""

import json
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

FORMAT = 1
DREAMER_V3_NAME = re.compile(r"\d{8}T\d{6}\w*-(?P<own>\w+)-(?P<successor>\w+)-\d+")
END_FLAG = re.compile(r"dones?|terminals?|terminated|terminations?|truncated|truncations?|timeouts?")
NOT_A_SENSOR = re.compile(
    rf"action|reward|discount|physics|image|stepid|about|is_.*|log.*|clip_.*|.*/.*|{END_FLAG.pattern}"
)
NEXT_OBSERVATION = re.compile(r"(next|new)_?(obs|state|image).*|(obs|state|image).*_(next|prime|tp1)", re.IGNORECASE)
SLICE_ROWS = 256  # frames read at once, which bounds the extra memory that a long file takes
ABOUT_TYPES = dict(env_id=str, action_repeat=int, image_size=int, render_size=int, cheap_render=bool, sensors=str)


class Rows(NamedTuple):
    obs: Tensor  # [N, 3, H, W] in uint8, or [N, D]
    action: Tensor  # [N, A], one-hot if discrete; zero at the start of an episode
    reward: Tensor  # [N]; zero at the start of an episode
    is_first: Tensor  # [N]
    is_terminal: Tensor  # [N]


def write_episode(path: Path, rows: Rows, about: dict[str, Any]) -> None:
    """Write GenRL's layout, plus a JSON note of the settings that made the episode."""
    arrays = dict(observation=rows.obs, action=rows.action, reward=rows.reward[:, None], is_first=rows.is_first)
    arrays |= dict(is_last=rows.is_first.roll(-1), is_terminal=rows.is_terminal)
    arrays |= dict(discount=1 - rows.is_terminal[:, None].float())
    path.parent.mkdir(parents=True, exist_ok=True)
    with (partial := path.with_suffix(".partial")).open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, about=json.dumps(about | {"format": FORMAT}), **arrays)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype

    @classmethod
    def read(cls, member: IO[bytes]) -> "Header":
        old = np.lib.format.read_magic(member) == (1, 0)
        return cls(*(np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(member))

    @property
    def is_image(self) -> bool:
        return self.dtype == np.uint8 and len(self.shape) == 4


class EpisodeFile:
    """One .npz file. Opening it reads only the arrays' headers."""

    def __init__(self, path: Path) -> None:
        self.path, self.headers = path, dict[str, Header]()
        with self.archive() as archive:
            self.checksum = zlib.crc32(str([member.CRC for member in archive.infolist()]).encode())
            for name in (name for name in archive.namelist() if name.endswith(".npy")):
                with archive.open(name) as member:
                    self.headers[name.removesuffix(".npy")] = Header.read(member)
        self.rows = self.header("action").shape[0]
        # Of DreamerV3's stream, rather than an episode. Its steps carry ids, and only then does the name mean anything.
        self.is_chunk = any(key in self.headers and self.headers[key].dtype == np.uint8 for key in ("stepid", "id"))
        name_parts = DREAMER_V3_NAME.fullmatch(path.stem) if self.is_chunk else None
        self.own_id, self.successor_id = name_parts.groups() if name_parts else (str(path), "")
        if self.rows < (1 if self.is_chunk else 2):
            raise ValueError(f"{path} is too short to hold a step ({self.rows} rows): remove it")

    def require_observation_rows(self) -> None:
        """In a table of transitions, a row's action follows its observation, and `done` may be a time limit."""
        marks_ends = self.headers.keys() & {"is_terminal", "discount"}
        for key in self.headers:
            if NEXT_OBSERVATION.fullmatch(key) or (END_FLAG.fullmatch(key) and not marks_ends):
                raise ValueError(
                    f"{self.path} has {key}, so it seems to list transitions: store each observation once, with the "
                    "action and the reward that led to it, and mark episodes with is_first and is_terminal"
                )

    @contextmanager
    def archive(self) -> Iterator[ZipFile]:
        try:
            with ZipFile(self.path) as archive:
                yield archive
        except (BadZipFile, EOFError, OSError, RuntimeError, ValueError, zlib.error) as error:
            raise ValueError(f"{self.path} is damaged ({error}): replace or remove it") from error

    def header(self, key: str) -> Header:
        if key not in self.headers:
            raise ValueError(f"{self.path} has no {key}, only {', '.join(self.headers) or 'other files'}: remove it")
        if (header := self.headers[key]).dtype.kind not in "biuf" or not header.shape or 0 in header.shape[1:]:
            raise ValueError(f"{self.path}: {key} must be an array of numbers with a row per step")
        return header

    def row_shape(self, key: str) -> tuple[int, ...]:
        if (shape := self.header(key).shape)[0] != self.rows:
            raise ValueError(f"{self.path} has {shape[0]} rows of {key}, but {self.rows} of action: mend or remove it")
        return shape[1:]

    def array(self, key: str) -> np.ndarray:
        with self.archive() as archive, archive.open(f"{key}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    def floats(self, key: str) -> Tensor:
        """[rows, size]"""
        self.row_shape(key)
        values = torch.from_numpy(self.array(key).astype(np.float32)).reshape(self.rows, -1)
        if not values.isfinite().all():
            raise ValueError(f"{self.path} has a value of {key} that is not finite: mend or remove it")
        return values

    def scalars(self, key: str, default: float | None = None) -> Tensor:
        """[rows]"""
        if key not in self.headers and default is not None:
            return torch.full((self.rows,), default)
        if (values := self.floats(key)).shape[1] != 1:
            raise ValueError(f"{self.path} has {values.shape[1]} values of {key} a row, instead of one: mend it")
        return values[:, 0]

    def states(self, keys: Sequence[str]) -> Iterator[Tensor]:
        """Slices of [rows, size]."""
        return iter(torch.cat([self.floats(key) for key in keys], 1).split(SLICE_ROWS))

    def frame_shape(self, key: str) -> tuple[int, ...]:
        """The height and width of RGB frames, which may be channels-last, or channels-first and stacked."""
        shape = self.row_shape(key)
        if not self.header(key).is_image or (shape[2] != 3 and (shape[0] % 3 or shape[0] > shape[2])):
            raise ValueError(f"{self.path}: {key} is {self.header(key).dtype} {shape}, but frames must be uint8 RGB")
        return shape[:2] if shape[2] == 3 else shape[1:]

    def byte_slices(self, key: str) -> Iterator[Tensor]:
        if self.header(key).fortran_order:  # its rows are interleaved
            yield from torch.from_numpy(self.array(key)).split(SLICE_ROWS)
            return
        with self.archive() as archive, archive.open(f"{key}.npy") as member:
            shape = Header.read(member).shape[1:]
            for start in range(0, self.rows, SLICE_ROWS):
                count = min(SLICE_ROWS, self.rows - start)
                content = bytearray(member.read(count * math.prod(shape)))
                yield torch.frombuffer(content, dtype=torch.uint8).view(count, *shape)

    def frames(self, key: str, size: int) -> Iterator[Tensor]:
        """Slices of [rows, 3, size, size]. Of a stack, the newest frame."""
        for part in self.byte_slices(key):
            part = part.permute(0, 3, 1, 2) if part.shape[3] == 3 else part[:, -3:]
            yield part if part.shape[2:] == (size, size) else F.interpolate(part, size, mode="bilinear", antialias=True)

    @cached_property
    def about(self) -> dict[str, Any]:
        """The settings that made the file, if it is one of ours."""
        try:
            about = json.loads(self.array("about").item()) if "about" in self.headers else {}
            ours = about["format"] == FORMAT
        except (ValueError, TypeError, KeyError):
            return {}  # another tool's key of the same name
        return {name: about[name] for name, kind in ABOUT_TYPES.items() if ours and type(about.get(name)) is kind}


def is_replay_chunk(path: Path) -> bool:
    """A run directory may hold episodes, and beside them its replay, whose newest chunk may be half written."""
    try:
        with ZipFile(path) as archive:
            names = set(archive.namelist())
    except (BadZipFile, OSError):
        return "replay" in path.parts[-3:-1]
    return names == {"rows.npy"} or names >= {"obs.npy", "age.npy", "terminated.npy"}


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
        raise ValueError(f"{folder} is not a folder: give one that holds .npz episodes")
    if not (paths := [path for path in files_below(folder, (".npz",)) if not is_replay_chunk(path)]):
        raise ValueError(f"{folder} holds no .npz episodes: give a folder that does")
    return paths


def find_files(folder: Path) -> list[EpisodeFile]:
    """Every episode below the folder, in natural order, but with each DreamerV3 chunk followed by its successor."""
    paths = find_archives(folder)
    files = {file.own_id: file for file in map(EpisodeFile, paths)}  # a chunk that was saved twice sorts longest last
    successors, ordered = {file.successor_id for file in files.values()}, []
    for own_id in sorted(files, key=lambda own_id: own_id in successors):
        while own_id in files:
            ordered.append(files.pop(own_id))
            own_id = ordered[-1].successor_id
    return ordered


@dataclass
class Dataset:
    """The episodes below a folder. With a limit, only the last files that together have at most that many rows."""

    folder: Path
    limit: int = 0

    def __post_init__(self) -> None:
        self.files = find_files(self.folder)
        self.rows = sum(file.rows for file in self.files)
        while self.limit and self.rows > self.limit:
            self.rows -= (dropped := self.files.pop(0)).rows
            if not self.files:
                raise ValueError(f"{dropped.path} alone has {dropped.rows} rows: raise the limit of {self.limit}")
        for file in self.files:
            file.require_observation_rows()
        self.first = self.files[0]
        self.checksum = zlib.crc32(str([file.checksum for file in self.files]).encode())

    @cached_property
    def about(self) -> dict[str, Any]:
        """The settings that made those of the files that are ours."""
        ours = [file for file in self.files if file.about]
        return self.common("the settings", lambda file: file.about, ours) if ours else {}

    @property
    def has_frames(self) -> bool:
        """Whether the main observation is an image."""
        headers = self.first.headers
        return headers["observation"].is_image if "observation" in headers else "image" in headers

    def obs_keys(self, pixels: bool, sensors: Sequence[str] = ()) -> list[str]:
        """The arrays that make an observation. A state is `observation`, or else the sensors, or else every sensor."""
        headers = self.first.headers
        if "observation" in headers and headers["observation"].is_image == pixels:
            return ["observation"]
        found = [key for key, header in headers.items() if header.shape[:1] == (self.first.rows,)]
        found = [key for key in found if headers[key].dtype.kind == "f" and not NOT_A_SENSOR.fullmatch(key)]
        if not ("image" in headers if pixels else found):
            kind, other = ("frames", "state") if pixels else ("states", "pixel")
            raise ValueError(f"{self.first.path} holds no {kind}: try --encoder-type {other}")
        return ["image"] if pixels else list(sensors) or sorted(found)

    def common(self, what: str, measure: Callable[[EpisodeFile], Any], files: Sequence[EpisodeFile] = ()) -> Any:
        first, *others = files or self.files
        expected = measure(first)
        for file in others:
            if (found := measure(file)) != expected:
                raise ValueError(f"{file.path} has {what} {found}, but {first.path} has {expected}: keep them apart")
        return expected

    def obs_shape(self, keys: Sequence[str], pixels: bool) -> tuple[int, ...]:
        """The height and width of frames, or the length of states."""
        if pixels:
            return self.common("frames of", lambda file: file.frame_shape(keys[0]))
        return (sum(self.common("states of", lambda file: [math.prod(file.row_shape(key)) for key in keys])),)

    @cached_property
    def numbered_actions(self) -> bool:
        def numbered(file: EpisodeFile) -> bool:
            return file.header("action").dtype.kind in "iu" and math.prod(file.row_shape("action")) == 1

        return self.common("integer actions", numbered)

    def action_space(self) -> tuple[int, bool]:
        """The size of an action, and whether it is discrete: numbered, or one-hot throughout."""
        if self.numbered_actions:
            return 1 + max(int(file.scalars("action").max().clamp(min=0)) for file in self.files), True

        def one_hot(actions: Tensor) -> bool:
            return bool(((actions == 0) | (actions == 1)).all() and (actions.sum(1) <= 1).all())

        size = self.common("actions of size", lambda file: math.prod(file.row_shape("action")))
        return size, size > 1 and all(one_hot(file.floats("action")) for file in self.files)

    def read(
        self,
        keys: Sequence[str],
        image_size: int | None,
        action_dim: int,
        relabel: Callable[[EpisodeFile], Tensor] | None = None,
    ) -> Iterator[Rows]:
        """A slice of a file at a time. `relabel` gives a file other rewards than it holds."""
        last_action, successor_id = torch.zeros(1, action_dim), None
        for file in self.files:
            action = file.floats("action")
            if self.numbered_actions:
                if action.min() < 0 or action.max() >= action_dim:
                    raise ValueError(f"{file.path} has an action outside 0 to {action_dim - 1}: mend or remove it")
                action = F.one_hot(action[:, 0].long(), action_dim).float()
            elif not file.is_chunk and action.abs().max() > 1.001:  # DreamerV3 stores its draws before clipping
                raise ValueError(
                    f"{file.path} has an action outside -1 to 1: rescale them, or store choices as integers"
                )
            is_first = file.scalars("is_first", 0.0) != 0
            is_first[0] |= file.own_id != successor_id
            if file.is_chunk:  # DreamerV3 stores the action taken after each observation
                action, last_action = torch.cat([last_action, action[:-1]]), action[-1:]
            successor_id = file.successor_id
            has_flag = "is_terminal" in file.headers
            is_terminal = file.scalars("is_terminal") != 0 if has_flag else file.scalars("discount", 1.0) == 0
            reward = relabel(file) if relabel else file.scalars("reward")
            columns = action * ~is_first[:, None], reward * ~is_first, is_first, is_terminal & ~is_first
            obs = file.frames(keys[0], image_size) if image_size else file.states(keys)
            yield from map(Rows, obs, *(column.split(SLICE_ROWS) for column in columns))
