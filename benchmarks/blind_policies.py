"""What a policy that sees nothing scores on rad_sac.py's evaluation episodes, as a floor for the augmentation study.

python benchmarks/blind_policies.py --domain-name ball_in_cup
"""

from statistics import fmean

import gymnasium as gym
import numpy as np
import tyro

import rad_sac


def episode_return(env: gym.Env, seed: int, largest_action: float) -> float:
    env.reset(seed=seed)
    generator = np.random.default_rng(seed)
    total, done = 0.0, False
    while not done:
        action = generator.uniform(-largest_action, largest_action, env.action_space.shape)
        _, reward, terminated, truncated, _ = env.step(action.astype(np.float32))
        total += float(reward)
        done = terminated or truncated
    return total


def main(domain_name: str = "cartpole", seeds: tuple[int, ...] = (1, 2, 3)) -> None:
    for seed in seeds:
        args = rad_sac.make_args(domain_name=domain_name, seed=seed, encoder_type="state")
        episodes = [rad_sac.evaluation_seed(args, number) for number in range(args.num_eval_episodes)]
        with rad_sac.make_env(args) as env:
            for name, largest_action in {"no action": 0.0, "random actions": 1.0}.items():
                score = fmean(episode_return(env, episode, largest_action) for episode in episodes)
                print(f"seed {seed}, {name}: {score:.0f}")


if __name__ == "__main__":
    tyro.cli(main)
