"""Trains Stable-Baselines3's SAC with its defaults, on one thread, as a yardstick for rad_sac.py from state.

python benchmarks/sb3_sac.py --env-id Hopper-v5 --seed 1 >> benchmarks/results/sb3_sac.csv
"""

import time

import gymnasium as gym
import torch
import tyro
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor


def main(env_id: str = "Hopper-v5", seed: int = 1, total_timesteps: int = 100_000, eval_every: int = 20_000) -> None:
    """Prints a row of a results file for each evaluation: CPU seconds, and the mean return of 10 episodes."""
    torch.set_num_threads(1)
    start, model = time.process_time(), SAC("MlpPolicy", env_id, seed=seed, device="cpu")
    eval_env = Monitor(gym.make(env_id))
    while model.num_timesteps < total_timesteps:
        model.learn(min(eval_every, total_timesteps - model.num_timesteps), reset_num_timesteps=False)
        eval_env.reset(seed=seed + 1000)
        score, seconds = evaluate_policy(model, eval_env, 10)[0], time.process_time() - start
        print(f"{env_id},,{seed},{model.num_timesteps},{seconds:.2f},eval/episodic_return,{score:.1f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
