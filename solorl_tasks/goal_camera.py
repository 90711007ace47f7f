"""Frames for skewfit.py from Gymnasium's goal environments, and from pictures."""

import functools
import math
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from common import UserError
from solorl_tasks.goal_world import VIDEO_SIZE
from solorl_tasks.observations import rgb_frame, without_batch

CHANNELS = (1, 3, 4)
MAZE_FRAME = 48  # the least side at which a maze is drawn


def is_picture(shape: tuple[int, ...]) -> bool:
    """A grid of at least 8 x 8, with any channels last or first."""
    shape = without_batch(shape)
    if len(shape) == 3:
        shape = shape[:2] if shape[2] in CHANNELS else shape[1:] if shape[0] in CHANNELS else ()
    return len(shape) == 2 and min(shape) >= 8


def as_rgb(frame: Any) -> np.ndarray:
    """Bytes, [H, W, 3]."""
    if not is_picture(np.shape(frame)):
        raise UserError(f"a frame is a {type(frame).__name__} of shape {np.shape(frame)}: give one of (H, W, 3)")
    return rgb_frame(frame, "a frame")


def sides(frame: Any) -> tuple[int, int]:
    height, width, _ = as_rgb(frame).shape
    return height, width


def resized(frame: Any, size: int) -> np.ndarray:
    """A whole picture, averaged to [size, size, 3]."""
    return np.array(Image.fromarray(as_rgb(frame)).resize((size, size), Image.Resampling.BOX))


def as_goal(picture: Any, camera_sides: tuple[int, int], size: int, name: str = "the goal") -> np.ndarray:
    """A picture of a goal, resized. One that was cropped, padded or cut out would become another goal."""
    values = np.asarray(picture)
    if values.ndim == 3 and values.shape[2] == 4 and np.ptp(values[..., 3]):
        raise UserError(f"{name} is partly transparent: give the whole scene, with its background")
    height, width = sides(values)
    wanted = camera_sides[1] / camera_sides[0]
    is_squeezed = height == width in (size, VIDEO_SIZE)  # as are observation.png and the videos, whatever the camera
    if abs(width - wanted * height) > max(1, wanted) / 2 and not is_squeezed:  # scaling rounds a side
        cause = f"{name} is {width} x {height}, and the camera's aspect ratio is {wanted:.3g} to 1"
        raise UserError(f"{cause}: give the whole scene, with no crop or margin")
    return resized(values, size)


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
