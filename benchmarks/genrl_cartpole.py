"""Write the data and the video prompt of genrl.py's cartpole-balance run.

python benchmarks/genrl_cartpole.py runs/cartpole

A linear controller with action noise stands in for the replay of trained agents that the paper's data holds.
"""

from pathlib import Path

import numpy as np
import torch
import tyro

import genrl
from common.video import write_video

GAINS = np.array([0.2, 3.5, 0.3, 0.9])  # for the cart's position and the pole's angle, and then their speeds


def main(folder: Path, /, episodes: int = 200, steps: int = 47) -> None:
    """Write episodes whose noise grows from slight to more than the controller can withstand, and balance.mp4."""
    args = genrl.make_args(env_id="dm_control/cartpole-balance-v0")
    env = genrl.make_env(args)

    def play(seed: int, noise: float) -> genrl.Episode:
        episode, generator = genrl.Episode(env, seed), np.random.default_rng(seed)
        for _ in range(steps):
            push = GAINS @ env.get_wrapper_attr("physics").get_state()
            episode.step(torch.tensor([push.clip(-1, 1) + noise * generator.normal()]).clamp(-1, 1).float())
        return episode

    for seed, noise in enumerate(np.linspace(0.1, 1.0, episodes)):
        play(seed, noise).save(folder / "episodes" / f"{seed:06d}.npz", args)
    frames = [frame.permute(1, 2, 0).numpy() for frame in play(episodes, noise=0).frames]
    write_video(folder / "balance.mp4", frames, fps=12.5)


if __name__ == "__main__":
    tyro.cli(main)
