"""What moves behind a dm_control scene: generated shapes, or a user's pictures and videos."""

import math
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from common import UserError
from common.video import signals_held

Background = Callable[[float], Image.Image]  # a square RGB picture for each second of an episode

SIDE = 256
PICTURES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
VIDEOS = {".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".webm"}
MOST_FILES = 100_000
CLIP_SECONDS, CLIP_RATE = 5, 25
SHAPES = 16
SHADES = (20, 200)  # of each channel: the whole range would be gaudier than any video


def there_and_back(position: np.ndarray | float) -> Any:
    """Runs from 0 to 1 and back again as the position grows by 2."""
    return np.abs((np.asarray(position) + 1) % 2 - 1)


def generated(rng: np.random.Generator) -> Background:
    """Discs and boxes of random colours, which bounce over a smooth field of others."""
    field = Image.fromarray(rng.integers(*SHADES, size=(4, 4, 3), dtype=np.uint8))
    field = field.resize((SIDE // 2, SIDE // 2), Image.Resampling.BICUBIC)
    colours = rng.integers(*SHADES, size=(SHAPES, 3)).tolist()
    starts = rng.uniform(0, 2, (SHAPES, 2))
    speeds = rng.uniform(-0.3, 0.3, (SHAPES, 2))  # in sides a second
    radii = rng.uniform(0.03, 0.12, (SHAPES, 2))

    def picture_at(seconds: float) -> Image.Image:
        picture = field.copy()
        pen = ImageDraw.Draw(picture)
        centres = there_and_back(starts + speeds * seconds)
        boxes = picture.width * np.hstack([centres - radii, centres + radii])
        for number, (box, colour) in enumerate(zip(boxes.tolist(), colours, strict=True)):
            (pen.ellipse if number % 2 else pen.rectangle)(box, tuple(colour))
        return picture

    return picture_at


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        cause = " ".join(str(error).split())[:120]
        raise UserError(f"cannot read the background {path} ({cause}): mend it, or take it out of the folder") from None


def panned(path: Path, rng: np.random.Generator) -> Background:
    """A window of three quarters of the picture's shorter side, which drifts over it."""
    with reading(path), Image.open(path) as file:
        picture = ImageOps.exif_transpose(file).convert("RGBA")
    picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    picture = ImageOps.cover(picture, (SIDE * 4 // 3, SIDE * 4 // 3))
    room = np.array(picture.size) - SIDE
    start = rng.uniform(0, 2, 2)
    angle = rng.uniform(0, 2 * math.pi)
    speed = 0.1 * SIDE * np.array([math.cos(angle), math.sin(angle)]) / room  # a tenth of the window a second

    def picture_at(seconds: float) -> Image.Image:
        left, top = np.rint(room * there_and_back(start + speed * seconds)).tolist()
        return picture.crop((left, top, left + SIDE, top + SIDE))

    return picture_at


def decoded(path: Path, start: float, count: int) -> tuple[np.ndarray, float]:
    """The central squares of up to `count` frames, [N, SIDE, SIDE, 3], and the file's seconds, or 0 if it does not say.

    moviepy's reader stretches a phone's upright videos, and repeats the last frame of one whose sound is longer.
    """
    from moviepy.config import FFMPEG_BINARY  # slow to import

    square = f"fps={CLIP_RATE}:round=up,scale={SIDE}:{SIDE}:force_original_aspect_ratio=increase,crop={SIDE}:{SIDE}"
    source = ["-nostdin", "-ss", str(start), "-i", str(path.absolute())]
    output = ["-vf", square, "-frames:v", str(count), "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    with signals_held():
        ffmpeg = subprocess.run([FFMPEG_BINARY, *source, *output], capture_output=True)
    length = re.search(rb"Duration: (\d+):(\d+):([\d.]+)", ffmpeg.stderr)
    seconds = 3600 * int(length[1]) + 60 * int(length[2]) + float(length[3]) if length else 0
    return np.frombuffer(ffmpeg.stdout, np.uint8).reshape(-1, SIDE, SIDE, 3), seconds


def played(path: Path, rng: np.random.Generator) -> Background:
    """A few seconds of the video, forwards and backwards."""
    start = rng.uniform(0, max(0, checked_seconds(path) - CLIP_SECONDS))
    frames, _ = decoded(path, start, CLIP_SECONDS * CLIP_RATE)
    if len(frames) < CLIP_RATE and start:  # its pictures end before the length that it states
        frames, _ = decoded(path, 0, CLIP_SECONDS * CLIP_RATE)
    last = len(frames) - 1
    return lambda seconds: Image.fromarray(frames[round(last * there_and_back(seconds * CLIP_RATE / max(1, last)))])


def checked_seconds(path: Path) -> float:
    """Reads a picture, or a video's first frame, so that a wrong file shows before a run and not hours into it."""
    with reading(path):
        return stated_seconds(path.absolute(), path.stat().st_mtime)


@cache
def stated_seconds(path: Path, changed_at: float) -> float:
    if path.suffix.lower() in VIDEOS:
        frames, seconds = decoded(path, 0, 1)
        if not len(frames):
            raise ValueError("it has no frames")
        return seconds
    with Image.open(path) as file:
        if file.mode.startswith(("I", "F")):  # Pillow's conversion would clip them
            raise ValueError("it has more than 8 bits a pixel")
        file.draft(None, (1, 1))  # a JPEG is then read at an eighth of its size
        file.load()
    return 0


def visible_files(root: Path) -> Iterator[Path]:
    """In an order that is the same on any machine. Links are followed, but no folder is read twice."""
    seen = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        is_new = os.path.realpath(folder) not in seen
        seen.add(os.path.realpath(folder))
        subfolders[:] = sorted(name for name in subfolders if is_new and not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(names) if is_new and not name.startswith("."))


def background_files(folder: str) -> list[Path]:
    """The pictures and videos in and below it."""
    found = (path for path in visible_files(Path(folder).expanduser()) if path.suffix.lower() in PICTURES | VIDEOS)
    files = list(islice(found, MOST_FILES + 1))
    if not 0 < len(files) <= MOST_FILES:
        kinds = ", ".join(sorted(PICTURES | VIDEOS))
        raise UserError(f"background_dir must be a folder with 1 to {MOST_FILES:,} of {kinds}, and {folder} is not")
    for path in files:
        checked_seconds(path)
    return files


def draw_background(files: list[Path], rng: np.random.Generator) -> Background:
    """One of the files, or with none a generated one."""
    if not files:
        return generated(rng)
    path = files[rng.integers(len(files))]
    return (panned if path.suffix.lower() in PICTURES else played)(path, rng)
