#!/usr/bin/env bash
# Makes the runs behind results/dreamer.csv, but for the trials on seed 41. docs/sweeps.md has the options.
set -euo pipefail
cd "$(dirname "$0")/.."

runs() {
    for seed in 1 2; do
        for domain in cartpole finger reacher cheetah walker ball_in_cup; do
            echo "$domain-$seed --seed $seed --domain-name $domain"
        done
        for domain in cartpole reacher walker ball_in_cup; do
            echo "pixel-$domain-$seed --seed $seed --domain-name $domain --encoder-type pixel"
        done
    done
    echo "finger-3 --seed 3 --domain-name finger"
    for domain in finger cheetah; do
        echo "pixel-$domain-1 --domain-name $domain --encoder-type pixel"
    done
    for domain in cartpole walker; do
        echo "mlp-$domain-1 --domain-name $domain --encoder-type pixel --old-env --image-net mlp"
    done
    echo "minigrid-1 --env-id MiniGrid-Empty-Random-6x6-v0 --total-timesteps 4e4 --eval-every 1e4"
    for seed in 1 2 3; do
        echo "swingup-$seed --seed $seed --no-standardise --save-episodes train"
    done
    echo "balance-1 --task-name balance --encoder-type pixel --old-env --image-net mlp --total-timesteps 5e4 --eval-every 1e4"
    echo "offline-3 --seed 3 --no-standardise --data-dir @swingup-3/episodes/train"
}

runs | python -m solorl_tools.sweep dreamer.py --then "python benchmarks/collect.py dreamer {} --out {}" "$@"
