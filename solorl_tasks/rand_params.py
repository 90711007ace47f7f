"""PEARL's walker and hopper, whose masses, inertias, damping and friction are hidden."""

from typing import Any, ClassVar

import numpy as np

from solorl_tasks.mujoco_family import Body


class WalkerRandParams(Body):
    """A task scales each element of these arrays of the model, by the base to a power between -3 and 3."""

    BASES: ClassVar = dict(body_mass=1.5, body_inertia=1.5, dof_damping=1.3, geom_friction=1.5)
    gym_id = "Walker2d-v5"
    frame_skip = 8  # of 0.002 s, which makes the original's step of 0.016 s
    old_frame_skip = 5
    has_old_physics = True
    is_old = False
    defaults: ClassVar = Body.defaults | dict(
        num_train_tasks=40, num_test_tasks=10, num_eval_trials=2, next_obs_in_context=True, gamma=0.99,
        total_timesteps=450_000, learning_rate=3e-4, tau=0.005,  # the paper's rates: quicker critics diverge
    )  # fmt: skip
    paper_defaults: ClassVar = dict(total_timesteps=2_580_000, meta_batch=10, context_size=100, num_eval_trials=2)

    def __init__(self) -> None:
        super().__init__()
        self.unscaled = self.model_arrays()

    def model_arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self.sims[0].model, name).copy() for name in self.BASES}

    def make_sim(self) -> Any:
        sim = super().make_sim()
        if self.gym_id == "Walker2d-v5" and not self.is_old:
            sim.model.geom("foot_geom").friction[0] = 0.9  # the right foot's, which v5 raised to the left one's 1.9
        return sim

    def use_old_physics(self) -> None:
        self.is_old = True
        if self.frame_skip == WalkerRandParams.frame_skip:  # or a subclass has chosen its own
            self.frame_skip = self.old_frame_skip
        self.close()
        self.sims = [self.make_sim()]
        self.unscaled = self.model_arrays()

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        bases = np.repeat(list(self.BASES.values()), [array.size for array in self.unscaled.values()])
        return bases ** rng.uniform(-3, 3, (count, len(bases)))

    def set_task(self, sim: Any, task: np.ndarray) -> None:
        import mujoco

        for name, array in self.unscaled.items():
            scales, task = np.split(task, [array.size])
            getattr(sim.model, name)[:] = array * scales.reshape(array.shape)
        mujoco.mj_setConst(sim.model, sim.data)  # the contact solver has constants that follow from the masses

    def observe(self, data: Any) -> np.ndarray:
        return np.concatenate([data.qpos[1:], data.qvel.clip(-10, 10)])

    def reward(self, data: Any, velocity: np.ndarray, task: np.ndarray) -> float:
        return velocity[0] + 1 - 1e-3 * data.ctrl @ data.ctrl

    def healthy(self, data: Any) -> bool:
        return 0.8 < data.qpos[1] < 2 and abs(data.qpos[2]) < 1


class HopperRandParams(WalkerRandParams):
    gym_id = "Hopper-v5"
    old_frame_skip = 4
    defaults: ClassVar = WalkerRandParams.defaults | dict(total_timesteps=500_000)

    def healthy(self, data: Any) -> bool:
        bounded = (np.abs(np.concatenate([data.qpos[2:], data.qvel])) < 100).all()
        return data.qpos[1] > 0.7 and abs(data.qpos[2]) < 0.2 and bool(bounded)
