"""What moves behind a dm_control scene: generated shapes, or a user's pictures and videos."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from common import UserError

Background = Callable[[float], Image.Image]  # a square RGB picture for each second of an episode

SIDE = 256
PICTURES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
VIDEOS = {".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".webm"}
MOST_FILES = 100_000
CLIP_SECONDS, CLIP_RATE = 5, 25
SHAPES = 16
SHADES = (20, 200)  # of each channel: the whole range would be gaudier than any video


def there_and_back(position: np.ndarray | float) -> np.ndarray:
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


def played(path: Path, rng: np.random.Generator) -> Background:
    """The central square of a few seconds of the video, forwards and backwards."""
    from moviepy import VideoFileClip  # slow to import

    with reading(path), VideoFileClip(path, audio=False, target_resolution=(None, SIDE)) as clip:
        count = min(clip.n_frames, math.ceil(CLIP_SECONDS * clip.fps))
        first = rng.integers(clip.n_frames - count + 1)
        stride = max(1, round(clip.fps / CLIP_RATE))
        moments = (first + np.arange(0, count, stride)) / clip.fps
        frames = [ImageOps.fit(Image.fromarray(clip.get_frame(moment)), (SIDE, SIDE)) for moment in moments]
        rate, last = clip.fps / stride, len(frames) - 1
    return lambda seconds: frames[round(last * float(there_and_back(seconds * rate / max(1, last))))]


@cache
def require_readable(path: Path, changed_at: float) -> None:
    """Reads the file's header, so that a wrong file shows before a run and not hours into it."""
    from moviepy.video.io.ffmpeg_reader import ffmpeg_parse_infos

    with reading(path):
        if path.suffix.lower() in PICTURES:
            with Image.open(path) as file:
                if file.mode.startswith(("I", "F")):  # Pillow's conversion would clip them
                    raise ValueError("it has more than 8 bits a pixel")
        elif not ffmpeg_parse_infos(str(path)).get("video_n_frames"):
            raise ValueError("it has no frames")


def background_files(folder: str) -> list[Path]:
    """The pictures and videos in and below it, but for hidden ones, in an order that is the same on any machine."""
    root = Path(folder).expanduser()
    found = (path.relative_to(root) for path in root.rglob("*") if path.suffix.lower() in PICTURES | VIDEOS)
    visible = (name for name in found if not any(part.startswith(".") for part in name.parts))
    files = [root / name for name in sorted(islice(visible, MOST_FILES + 1), key=Path.as_posix)]
    if not 0 < len(files) <= MOST_FILES:
        kinds = ", ".join(sorted(PICTURES | VIDEOS))
        raise UserError(f"background_dir must be a folder with 1 to {MOST_FILES:,} of {kinds}, and {folder} is not")
    for path in files:
        with reading(path):
            require_readable(path, path.stat().st_mtime)
    return files


def draw_background(files: list[Path], rng: np.random.Generator) -> Background:
    """One of the files, or with none a generated one."""
    if not files:
        return generated(rng)
    path = files[rng.integers(len(files))]
    return (panned if path.suffix.lower() in PICTURES else played)(path, rng)
