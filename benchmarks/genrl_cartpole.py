"""Write the data and the video prompts of genrl.py's cartpole runs.

python benchmarks/genrl_cartpole.py runs/cartpole

A linear controller with action noise stands in for the replay of trained agents that the paper's data holds.
"""

from pathlib import Path

import numpy as np
import torch
import tyro

import genrl
from common.video import write_video
from solorl_tasks.cameras import Episode
from solorl_tasks.encoders import CHUNK

ENV_ID = "dm_control/cartpole-balance_sparse-v0"
GAINS = np.array([0.6, 4.4, 0.65, 1.15])  # for the cart's position and the pole's angle, and then their speeds
LIMITS = np.array([0.8, 0.6])  # an episode ends beyond these, so that a small model spends its latents near balance


def main(folder: Path, /, episodes: int = 300, steps: int = 47) -> None:
    """Write episodes whose noise grows until the controller often fails, and two videos that have none."""
    args = genrl.make_args(env_id=ENV_ID)
    env = genrl.make_env(args)

    def play(seed: int, noise: float, place: float = 0.0) -> Episode:
        episode, generator = Episode(env, seed), np.random.default_rng(seed)
        state = env.get_wrapper_attr("physics").get_state
        while len(episode.frames) <= steps and (abs(state()[:2]) < LIMITS).all():
            push = (GAINS @ (state() - [place, 0, 0, 0])).clip(-1, 1) + noise * generator.normal()
            episode.step(torch.tensor([push]).clamp(-1, 1).float())
        return episode

    for seed, noise in enumerate(np.linspace(0.3, 0.9, episodes)):
        play(seed, noise).save(folder / "episodes" / f"{seed:06d}.npz", args)
    for name, place in dict(centre=0.0, aside=0.4).items():  # the task pays only within 0.25 of the centre
        frames = play(episodes, noise=0, place=place).frames[-CHUNK:]
        write_video(folder / f"{name}.mp4", [frame.permute(1, 2, 0).numpy() for frame in frames], fps=12.5)


if __name__ == "__main__":
    tyro.cli(main)
