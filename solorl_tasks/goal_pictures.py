"""Videos of a world's episodes, and pictures for TensorBoard."""

import math
from pathlib import Path

import numpy as np
from torch import Tensor

from common.video import write_video
from solorl_tasks.goal_world import VIDEO_SIZE, World

SHOWN = 8  # episodes in a video, and frames in a row of TensorBoard's grid
FPS = 20


def beside_goal(world: World, states: np.ndarray, picture: np.ndarray) -> list[np.ndarray]:
    """The frames of one episode, [T + 1, S], each with the picture on its right."""
    return [np.hstack([frame, picture]) for frame in world.draw(states, VIDEO_SIZE)]


def film(world: World, states: np.ndarray, goals: np.ndarray, video: Path) -> None:
    """The first of these episodes, [N, T + 1, S], one after another."""
    frames = []
    for episode, picture in zip(states[:SHOWN], world.draw(goals[:SHOWN], VIDEO_SIZE), strict=True):
        frames += beside_goal(world, episode, picture)
    write_video(video, frames, FPS)


def coverage_picture(visits: Tensor) -> Tensor:
    """[1, 3, bins, bins], on a log scale, with the second coordinate upward. Black cells were never visited."""
    return (255 * visits.log1p() / visits.max().log1p()).T.flip(0).expand(1, 3, -1, -1)


def enlarged(frames: Tensor) -> Tensor:
    """[N, 3, H, W], so that a row is at least 512 pixels wide. A browser would blur them."""
    factor = math.ceil(512 / (min(len(frames), SHOWN) * frames.shape[3]))
    return frames.repeat_interleave(factor, dim=2).repeat_interleave(factor, dim=3)
