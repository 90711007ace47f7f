#!/usr/bin/env bash
# Makes the runs behind results/skewfit.csv. docs/sweeps.md has the options.
set -euo pipefail
cd "$(dirname "$0")/.."

medium="--env-id PointMaze_Medium-v3 --total-timesteps 4.8e5 --eval-every 2.4e5"

runs() {
    for seed in 1 2 3; do
        echo "maze-$seed --seed $seed"
        echo "rig-$seed --seed $seed --skew-alpha 0"
        echo "umaze-$seed --seed $seed --env-id PointMaze_UMaze-v3"
        echo "medium-$seed --seed $seed $medium"
        echo "medium-rig-$seed --seed $seed $medium --skew-alpha 0"
    done
    for seed in 1 2; do
        echo "umaze-pixel-$seed --seed $seed --env-id PointMaze_UMaze-v3 --encoder-type pixel --eval-every 0"
        echo "vqvae-$seed --seed $seed --goal-model vqvae"
        echo "occluded-$seed --seed $seed --env-id occluded-maze"
        echo "lstm-$seed --seed $seed --env-id occluded-maze --lstm"
        echo "reacher-$seed --seed $seed --env-id reacher"
        echo "model-$seed --seed $seed --goal-source model"
        echo "state-$seed --seed $seed --encoder-type state"
    done
    # This one needs `pip install panda-gym`.
    echo "panda-1 --seed 1 --env-id PandaReach-v3 --total-timesteps 6e4 --eval-every 2e4"
}

runs | python -m solorl_tools.sweep skewfit.py --then "python benchmarks/collect.py skewfit {} --out {}" "$@"
