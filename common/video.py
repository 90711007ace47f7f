"""Frames out of MuJoCo on any machine, and into mp4 files."""

import functools
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

PROBE = """
import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
from OpenGL import GL
print(GL.glGetString(GL.GL_RENDERER).decode())
context.free()
"""
BACKENDS = ("egl", "glfw", "osmesa") if sys.platform == "linux" else ("glfw",)
INSTALL_HINT = "install EGL (Debian, Ubuntu: `apt install libegl1 libgl1 libgl1-mesa-dri`) or OSMesa (`libosmesa6`)"


@functools.cache
def probe(backend: str) -> str | None:
    """The renderer's name, if the back end works. A process can load only one, and a bad one may crash it."""
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-c", PROBE],
            env=os.environ | {"MUJOCO_GL": backend},
            capture_output=True,
            text=True,
            timeout=60,
        )
    except subprocess.TimeoutExpired:
        return None
    return result.stdout.splitlines()[-1] if result.returncode == 0 else None


def choose_renderer(required: bool) -> str | None:
    """Set MUJOCO_GL to a back end that works and describe it. Call this before importing a simulator."""
    # torch's optimisers import triton, whose LLVM crashes the process if it is loaded after Mesa's.
    import torch._dynamo  # noqa: F401

    # Mesa's software renderer loses more to its worker threads than it gains on frames this small.
    os.environ.setdefault("LP_NUM_THREADS", "0")
    wanted = os.environ.get("MUJOCO_GL")
    for backend in [wanted] if wanted else BACKENDS:
        if renderer := probe(backend):
            os.environ["MUJOCO_GL"] = backend
            return f"{backend}, {renderer}"
    if required:
        raise ValueError(f"MuJoCo cannot render here: unset MUJOCO_GL if you have set it, or {INSTALL_HINT}")
    os.environ["MUJOCO_GL"] = "off"  # otherwise dm_control fails on import
    return None


def write_picture(path: Path, frame: np.ndarray) -> None:
    """Write a uint8 frame of shape [H, W, 3]."""
    Image.fromarray(frame).save(path)


def write_video(path: Path, frames: Sequence[np.ndarray], fps: float) -> None:
    """Write uint8 frames of shape [H, W, 3] as an mp4 file."""
    from moviepy import ImageSequenceClip  # slow to import, and most runs record nothing

    # Browsers play H.264 only in 4:2:0, which needs even sides.
    height, width, _ = frames[0].shape
    frames = [np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge") for frame in frames]
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}")
    ImageSequenceClip(frames, fps=fps).write_videofile(str(partial), codec="libx264", logger=None)
    partial.replace(path)
