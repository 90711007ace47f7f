"""An arm that has to take the pose that it is shown."""

from typing import Any, ClassVar

import numpy as np

from common.video import choose_renderer
from solorl_tasks.goal_world import VIDEO_SIZE, World


class Reacher(World):
    """dm_control's two-link arm, without its target. A state is the joints' angles and then their velocities."""

    LIMITS = np.radians([180, 160])
    LINK = 0.12
    action_repeat = 4
    defaults: ClassVar = dict(
        fast=dict(
            horizon=25, total_timesteps=100_000, eval_every=20_000, num_eval_episodes=50, latent_size=6, num_filters=16,
            beta="0:0,500:0.1", model_updates=120, gamma=0.8, target_entropy=-0.5,
        ),
        paper=dict(total_timesteps=1_240_000, eval_every=40_000),  # as many iterations as on the mazes
    )  # fmt: skip

    def __init__(self, args: Any) -> None:
        super().__init__(args)
        renders = args.encoder_type == "pixel" or args.capture_video
        renderer = choose_renderer(required=renders)
        if renders:
            print(f"renderer: {renderer}")
        from dm_control import suite

        self.physics = suite.load("reacher", "easy").physics
        self.cameras: dict[int, Any] = {}
        named = self.physics.named.model
        visual = self.physics.model.vis
        named.geom_rgba["target", 3] = 0
        # At its own thickness the arm is under a pixel wide. Its masses stay as they are, and nothing collides.
        named.geom_size[["arm", "hand", "finger"], 0] = 0.03
        visual.global_.offwidth = visual.global_.offheight = max(args.image_size, VIDEO_SIZE)
        visual.quality.numslices, visual.quality.numstacks, visual.quality.numquads = 8, 4, 1

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.at(rng.uniform(-0.05, 0.05, (count, 2)))

    def pose(self, state: np.ndarray) -> None:
        """One simulator serves every episode, so nothing may carry over from the last."""
        with self.physics.reset_context():
            self.physics.set_state(state)

    def step(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        moved = []
        for one_state, control in zip(state, action, strict=True):
            self.pose(one_state)
            self.physics.set_control(control)
            self.physics.step(self.action_repeat)
            moved.append(self.physics.get_state())
        return np.stack(moved)

    def at(self, coordinates: np.ndarray) -> np.ndarray:
        return np.hstack([coordinates * self.LIMITS, np.zeros_like(coordinates)])

    def coordinates(self, state: np.ndarray) -> np.ndarray:
        return (((state[..., :2] + np.pi) % (2 * np.pi) - np.pi) / self.LIMITS).clip(-1, 1)

    def features(self, state: np.ndarray) -> np.ndarray:
        """The directions of the two links."""
        angles = state[..., :2].cumsum(-1)
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=-1)

    def position(self, state: np.ndarray) -> np.ndarray:
        """The fingertip, in metres."""
        return self.LINK * self.features(state).reshape(*state.shape[:-1], 2, 2).sum(-1)

    def draw(self, state: np.ndarray, size: int) -> np.ndarray:
        from dm_control.mujoco import Camera

        if size not in self.cameras:  # building one takes longer than drawing a small frame
            self.cameras[size] = Camera(self.physics, size, size, camera_id=0)
        effects = dict(shadow=False, reflection=False, skybox=False)
        frames = []
        for one_state in state:
            self.pose(one_state)
            frames.append(self.cameras[size].render(render_flag_overrides=effects).copy())
        return np.stack(frames)

    def close(self) -> None:
        self.cameras.clear()
        self.physics.free()
