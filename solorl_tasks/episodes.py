"""Episodes on disk, as .npz files in our layout, which is GenRL's with a note of the settings.

Row t holds an observation with the action and the reward that led to it. `solorl-import` converts other layouts.
"""

import io
import json
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import UserError
from solorl_tasks.files import find_archives
from solorl_tasks.naming import dm_domain

FORMAT = 1
ACTION_BOUND = 1.001  # 1, but for rounding
SLICE_ROWS = 256  # frames read at once, which bounds the extra memory that a long file takes
NEXT_OBSERVATION = re.compile(r"(next|new)_?(obs|state|image).*|(obs|state|image).*_(next|prime|tp1)", re.IGNORECASE)
# The settings that a file may note, and their types.
ABOUT_TYPES = dict(env_id=str, env_kwargs=str, max_episode_steps=int, action_repeat=int, obs_keys=str, sensors=str)
ABOUT_TYPES |= dict(image_size=int, render_size=int, cheap_render=bool, old_env=bool)


class Rows(NamedTuple):
    obs: dict[str, Tensor]  # an "image", [N, 3, H, W] in uint8, or a "vector", [N, D], or both
    action: Tensor  # [N, A], one-hot if discrete; zero at the start of an episode
    reward: Tensor  # [N]; zero at the start of an episode
    is_first: Tensor  # [N]
    is_terminal: Tensor  # [N]


def episode_bytes(rows: Rows, about: dict[str, Any], **others: Any) -> bytes:
    """The content of a file. A vector has an array of its own only beside an image."""
    arrays = rows.obs.copy()
    arrays = dict(observation=arrays.pop("image" if "image" in arrays else "vector")) | arrays
    arrays |= dict(action=rows.action, reward=rows.reward[:, None], is_first=rows.is_first)
    arrays |= dict(is_last=rows.is_first.roll(-1), is_terminal=rows.is_terminal)
    arrays |= dict(discount=1 - rows.is_terminal[:, None].float())
    content = io.BytesIO()
    np.savez_compressed(content, allow_pickle=False, about=json.dumps(about | {"format": FORMAT}), **arrays, **others)
    return content.getvalue()


def write_episode(path: Path, rows: Rows, about: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with (partial := path.with_suffix(".partial")).open("wb") as file:
        file.write(episode_bytes(rows, about))
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def checksum_of(parts: list[int]) -> int:
    return zlib.crc32(str(parts).encode())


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
        self.path = path
        self.headers: dict[str, Header] = {}
        with self.archive() as archive:
            self.checksum = checksum_of([member.CRC for member in archive.infolist()])
            for name in (name for name in archive.namelist() if name.endswith(".npy")):
                with archive.open(name) as member:
                    self.headers[name.removesuffix(".npy")] = Header.read(member)
        self.rows = self.header("action").shape[0]
        if not self.rows:
            raise UserError(f"{path} is empty: remove it")

    @property
    def is_chunk(self) -> bool:
        """Whether it is a part of DreamerV3's stream, whose steps carry ids, and whose actions follow their rows."""
        return any(key in self.headers and self.headers[key].dtype == np.uint8 for key in ("stepid", "id"))

    @property
    def has_our_layout(self) -> bool:
        if self.is_chunk or not self.headers.keys() >= {"observation", "is_first", "is_terminal"}:
            return False
        shape = self.headers["observation"].shape
        has_other_frames = self.headers["observation"].is_image and (shape[1] != 3 or shape[3] <= 4)
        return not (has_other_frames or any(map(NEXT_OBSERVATION.fullmatch, self.headers)))

    @contextmanager
    def archive(self) -> Iterator[ZipFile]:
        try:
            with ZipFile(self.path) as archive:
                yield archive
        except (BadZipFile, EOFError, OSError, RuntimeError, ValueError, zlib.error) as error:
            raise UserError(f"{self.path} is damaged ({error}): replace or remove it") from error

    def header(self, key: str) -> Header:
        if key not in self.headers:
            raise UserError(f"{self.path} has no {key}, only {', '.join(self.headers) or 'other files'}: remove it")
        if (header := self.headers[key]).dtype.kind not in "biuf" or not header.shape or 0 in header.shape[1:]:
            raise UserError(f"{self.path}: {key} must be an array of numbers with a row per step")
        return header

    def row_shape(self, key: str) -> tuple[int, ...]:
        if (shape := self.header(key).shape)[0] != self.rows:
            raise UserError(f"{self.path} has {shape[0]} rows of {key}, but {self.rows} of action: mend or remove it")
        return shape[1:]

    def array(self, key: str) -> np.ndarray:
        with self.archive() as archive, archive.open(f"{key}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    def floats(self, key: str) -> Tensor:
        """[rows, size]"""
        self.row_shape(key)
        values = torch.from_numpy(self.array(key).astype(np.float32)).reshape(self.rows, -1)
        if not values.isfinite().all():
            raise UserError(f"{self.path} has a value of {key} that is not finite: mend or remove it")
        return values

    def scalars(self, key: str) -> Tensor:
        """[rows]"""
        if (values := self.floats(key)).shape[1] != 1:
            raise UserError(f"{self.path} has {values.shape[1]} values of {key} a row, instead of one: mend it")
        return values[:, 0]

    @property
    def has_numbered_actions(self) -> bool:
        return self.header("action").dtype.kind in "iu" and math.prod(self.row_shape("action")) == 1

    @property
    def overshoots(self) -> bool:
        """Whether it has a continuous action outside -1 to 1."""
        return not self.has_numbered_actions and bool(self.floats("action").abs().max() > ACTION_BOUND)

    def actions(self, size: int, clip: bool = False) -> Tensor:
        """[rows, size]. Numbered ones become one-hot. `clip` says that the environment clipped them to -1 to 1."""
        action = self.floats("action")
        if self.has_numbered_actions:
            if action.min() < 0 or action.max() >= size:
                raise UserError(f"{self.path} has an action outside 0 to {size - 1}: mend or remove it")
            return F.one_hot(action[:, 0].long(), size).float()
        if (largest := action.abs().max()) <= ACTION_BOUND:
            return action
        if not clip:
            raise UserError(
                f"{self.path} has an action outside -1 to 1, of size {largest:.3g}. If the environment clipped them to "
                "that range, name it with --env-id, or clip them with `solorl-import --clip-actions`. If it has other "
                "bounds, map those onto -1 to 1. Store choices as integers"
            )
        return action.clamp(-1, 1)

    def frames(self, size: int) -> Iterator[Tensor]:
        """Slices of the observations, [rows, 3, size, size]."""
        for part in self.byte_slices("observation"):
            yield part if part.shape[2:] == (size, size) else F.interpolate(part, size, mode="bilinear", antialias=True)

    def byte_slices(self, key: str) -> Iterator[Tensor]:
        shape = self.row_shape(key)
        if self.header(key).fortran_order:  # its rows are interleaved
            yield from torch.from_numpy(self.array(key)).split(SLICE_ROWS)
            return
        with self.archive() as archive, archive.open(f"{key}.npy") as member:
            Header.read(member)
            for start in range(0, self.rows, SLICE_ROWS):
                count = min(SLICE_ROWS, self.rows - start)
                content = bytearray(member.read(count * math.prod(shape)))
                yield torch.frombuffer(content, dtype=torch.uint8).view(count, *shape)

    @cached_property
    def about(self) -> dict[str, Any]:
        """The settings that made the file, as far as it notes them."""
        try:
            about = json.loads(self.array("about").item())
            is_ours = about["format"] == FORMAT
        except (UserError, ValueError, TypeError, KeyError):
            return {}  # there is none, or it is another tool's key of the same name
        if "observation" not in self.headers or not self.headers["observation"].is_image:
            about.pop("old_env", None)  # it tells how frames were drawn
        elif "render_size" in about:
            about.setdefault("old_env", True)  # which the first releases did not note
        return {name: about[name] for name, kind in ABOUT_TYPES.items() if is_ours and type(about.get(name)) is kind}


def last_files(files: list[EpisodeFile], limit: int) -> list[EpisodeFile]:
    """Those at the end that together have at most that many rows. A limit of 0 keeps all."""
    rows_from_the_end = np.cumsum([file.rows for file in reversed(files)])
    if not (count := int((rows_from_the_end <= (limit or math.inf)).sum())):
        raise UserError(f"{files[-1].path} alone has {files[-1].rows} rows: raise the limit of {limit}")
    return files[-count:]


def agreed(files: list[EpisodeFile], what: str, measure: Callable[[EpisodeFile], Any]) -> Any:
    """A property that all the files must share."""
    expected = measure(files[0])
    for file in files[1:]:
        if (found := measure(file)) != expected:
            raise UserError(f"{file.path} has {what} {found}, but {files[0].path} has {expected}: keep them apart")
    return expected


def noted_settings(files: list[EpisodeFile]) -> dict[str, Any]:
    """Each setting that some of the files note. They must agree on it."""

    def setting(name: str) -> Any:
        noting = [file for file in files if name in file.about]
        if name == "old_env" and not dm_domain(noting[0].about.get("env_id", "")):  # only there is a sky lost
            return any(file.about[name] for file in noting)
        return agreed(noting, f"the setting {name}", lambda file: file.about[name])

    return {name: setting(name) for name in ABOUT_TYPES if any(name in file.about for file in files)}


class Dataset:
    """The episodes below a folder, in natural order. With a limit, only the last files, of at most that many rows."""

    def __init__(self, folder: Path, limit: int = 0) -> None:
        self.folder = folder
        self.files = last_files([EpisodeFile(path) for path in find_archives(folder)], limit)
        for file in self.files:
            if not file.has_our_layout:
                raise UserError(f"{file.path} has another tool's layout: convert it with `solorl-import {folder} NEW`")
        self.first = self.files[0]
        self.rows = sum(file.rows for file in self.files)
        self.checksum = checksum_of([file.checksum for file in self.files])
        self.has_frames = agreed(self.files, "frames:", lambda file: file.header("observation").is_image)
        self.obs_shape = agreed(self.files, "observations of", lambda file: file.row_shape("observation"))
        self.numbered_actions = agreed(self.files, "integer actions:", lambda file: file.has_numbered_actions)
        self.about = noted_settings(self.files)
        self.vector_key = "vector" if self.has_frames else "observation"
        self.vector_size = agreed(self.files, "vectors of", self.vector_size_in)

    def vector_size_in(self, file: EpisodeFile) -> int:
        return math.prod(file.row_shape(self.vector_key)) if self.vector_key in file.headers else 0

    def action_space(self) -> tuple[int, bool]:
        """The size of an action, and whether it is discrete: numbered, or one-hot throughout."""
        if self.numbered_actions:
            return 1 + max(int(file.scalars("action").max().clamp(min=0)) for file in self.files), True

        def one_hot(actions: Tensor) -> bool:
            return bool(((actions == 0) | (actions == 1)).all() and (actions.sum(1) <= 1).all())

        size = agreed(self.files, "actions of size", lambda file: math.prod(file.row_shape("action")))
        return size, size > 1 and all(one_hot(file.floats("action")) for file in self.files)

    def read(self, image_size: int, action_dim: int, clip: bool = False) -> Iterator[Rows]:
        """A slice of a file at a time."""
        for file in self.files:
            is_first = file.scalars("is_first") != 0
            is_first[0] = True
            action = file.actions(action_dim, clip) * ~is_first[:, None]
            reward = file.scalars("reward") * ~is_first
            is_terminal = (file.scalars("is_terminal") != 0) & ~is_first
            parts = dict(image=file.frames(image_size)) if self.has_frames else {}
            if self.vector_size:
                parts["vector"] = iter(file.floats(self.vector_key).split(SLICE_ROWS))
            obs = (dict(zip(parts, slices, strict=True)) for slices in zip(*parts.values(), strict=True))
            yield from map(Rows, obs, *(column.split(SLICE_ROWS) for column in (action, reward, is_first, is_terminal)))
