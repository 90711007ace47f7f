"""Write the data and the video prompts of genrl.py's cartpole-swingup runs.

python benchmarks/genrl_cartpole.py runs/cartpole

A controller with action noise stands in for the replay of trained agents that the paper's data holds.
"""

from pathlib import Path

import numpy as np
import torch
import tyro

import genrl
from common.video import write_video

ENV_ID = "dm_control/cartpole-swingup-v0"
GRAVITY_PER_INERTIA = 14.7  # the pole's angular acceleration when it is level


def controller(state: np.ndarray) -> float:
    """Pumps energy into the pole until it has enough to stand, and balances it once it is near the top."""
    position, angle, speed, spin = state
    angle = (angle + np.pi) % (2 * np.pi) - np.pi
    if abs(angle) < 0.5:
        push = 0.2 * position + 3.5 * angle + 0.3 * speed + 0.9 * spin
    else:
        surplus = spin**2 / (2 * GRAVITY_PER_INERTIA) + np.cos(angle) - 1
        push = surplus * np.sign(spin * np.cos(angle)) - 0.2 * (position + speed)
    return float(np.clip(push, -1, 1))


def main(folder: Path, /, episodes: int = 300, steps: int = 63, seed: int = 1) -> None:
    """Write episodes whose noise grows from slight to overwhelming, upright.mp4 and hanging.mp4."""
    args, generator = genrl.make_args(env_id=ENV_ID), np.random.default_rng(seed)
    env = genrl.make_env(args)

    def play(steps: int, noise: float, strength: float = 1.0) -> genrl.Episode:
        episode = genrl.Episode(env, int(generator.integers(2**31)))
        for _ in range(steps):
            push = strength * controller(env.get_wrapper_attr("physics").get_state()) + noise * generator.normal()
            episode.step(torch.tensor([push]).clamp(-1, 1).float())
        return episode

    for number, noise in enumerate(np.linspace(0.1, 1.0, episodes)):
        play(steps, noise).save(folder / "episodes" / f"{number:06d}.npz", args)
    for name, strength in dict(upright=1.0, hanging=0.0).items():
        frames = play(120, noise=0.0, strength=strength).frames[-genrl.CHUNK :]
        write_video(folder / f"{name}.mp4", [frame.permute(1, 2, 0).numpy() for frame in frames], fps=12.5)


if __name__ == "__main__":
    tyro.cli(main)
