#!/usr/bin/env bash
# Makes the runs behind results/rad_sac.csv. docs/sweeps.md has the options.
set -euo pipefail
cd "$(dirname "$0")/.."

runs() {
    for seed in 1 3 4 5; do
        echo "cartpole-$seed --seed $seed --domain-name cartpole"
    done
    for seed in 3 4; do
        echo "no_aug-$seed --seed $seed --domain-name cartpole --data-augs no_aug"
        echo "state-$seed --seed $seed --domain-name cartpole --encoder-type state --total-timesteps 1e5"
    done
    for seed in 5 6; do
        echo "cup-$seed --seed $seed --domain-name ball_in_cup --total-timesteps 1e5"
        echo "finger-$seed --seed $seed --domain-name finger --total-timesteps 5e4 --eval-every 1e4"
    done
    beacon="--env-id solorl_tasks.beacon:Beacon-v0 --total-timesteps 12e3 --eval-every 2e3 --num-eval-episodes 50"
    for seed in 1 2; do
        echo "beacon-$seed --seed $seed $beacon"
        echo "beacon-camera-$seed --seed $seed $beacon --obs-keys camera"
        echo "beacon-joints-$seed --seed $seed $beacon --obs-keys joints --encoder-type state"
        echo "pendulum-$seed --seed $seed --env-id Pendulum-v1 --total-timesteps 2e4 --eval-every 4e3"
        echo "hopper-$seed --seed $seed --env-id Hopper-v5 --encoder-type state --total-timesteps 1e5"
    done
}

runs | python -m solorl_tools.sweep rad_sac.py --then "python benchmarks/collect.py rad_sac {} --out {}" "$@"
