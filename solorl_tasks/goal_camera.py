"""Frames for skewfit.py from Gymnasium's goal environments, and from pictures."""

import functools
import math
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from common import UserError

CHANNELS = (1, 3, 4)
MAZE_FRAME = 48  # the least side at which a maze is drawn


def is_picture(shape: tuple[int, ...]) -> bool:
    """A grid of at least 8 x 8, with any channels last or first."""
    if len(shape) == 3:
        shape = shape[:2] if shape[2] in CHANNELS else shape[1:] if shape[0] in CHANNELS else ()
    return len(shape) == 2 and min(shape) >= 8


def resized(frame: Any, size: int) -> np.ndarray:
    """A whole picture, averaged to [size, size, 3]."""
    if not is_picture(np.shape(frame)):
        raise UserError(f"a frame is a {type(frame).__name__} of shape {np.shape(frame)}: give one of (H, W, 3)")
    values = np.atleast_3d(frame)
    values = values if values.shape[2] in CHANNELS else np.moveaxis(values, 0, 2)
    values = np.rint(255 * values) if values.dtype.kind == "f" else values
    if not 0 <= values.min() <= values.max() <= 255:
        raise UserError(f"a frame runs from {np.min(frame)} to {np.max(frame)}: give bytes, or floats from 0 to 1")
    rgb = np.broadcast_to(values[..., :3], (*values.shape[:2], 3)).astype(np.uint8)
    return np.array(Image.fromarray(rgb).resize((size, size), Image.Resampling.BOX))


class MazeFromAbove(gym.Wrapper):
    """One of gymnasium-robotics' mazes without its goal's marker, which would show that goal to training.

    All copies of a maze share a renderer, since a hundred of them are live at once.
    """

    def __init__(self, env: gym.Env, size: int) -> None:
        import mujoco

        super().__init__(env)
        task: Any = env.unwrapped
        self.size = max(size, MAZE_FRAME)
        self.camera = mujoco.MjvCamera()
        task.model.site("target").rgba[3] = 0
        side = (max(task.maze.map_length, task.maze.map_width) - 1) * task.maze.maze_size_scaling  # to mid-wall
        self.camera.distance = side / 2 / math.tan(math.radians(task.model.vis.global_.fovy / 2))
        self.camera.elevation = -90

    def render(self) -> Any:
        import mujoco

        task: Any = self.env.unwrapped
        renderer = maze_renderer(task.spec.id, self.size)
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mj_kinematics(task.model, task.data)  # a step leaves the bodies where they were before it
        mujoco.mjv_updateScene(task.model, task.data, mujoco.MjvOption(), None, self.camera, everything, renderer.scene)
        return renderer.render()


@functools.cache
def maze_renderer(env_id: str, size: int) -> Any:
    import mujoco

    model = gym.make(env_id).get_wrapper_attr("model")
    visual = model.vis
    visual.global_.offwidth = visual.global_.offheight = size
    visual.quality.numslices, visual.quality.numstacks, visual.quality.numquads = 8, 4, 1
    renderer = mujoco.Renderer(model, size, size)
    for effect in ("SHADOW", "REFLECTION", "SKYBOX"):
        renderer.scene.flags[getattr(mujoco.mjtRndFlag, f"mjRND_{effect}")] = False
    return renderer
