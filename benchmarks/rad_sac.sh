#!/usr/bin/env bash
# Makes the runs behind results/rad_sac.csv. docs/sweeps.md has the options.
set -euo pipefail
cd "$(dirname "$0")/.."

runs() {
    echo "stand-1 --domain-name walker --task-name stand --total-timesteps 1e5"
    echo "pendulum_swingup-1 --domain-name pendulum --task-name swingup --total-timesteps 1e5"
    for seed in 1 2 3; do
        echo "cartpole-$seed --seed $seed --domain-name cartpole"
        for domain in finger reacher cheetah walker ball_in_cup; do
            echo "$domain-$seed --seed $seed --domain-name $domain --total-timesteps 1e5"
        done
        for domain in cartpole finger reacher cheetah walker ball_in_cup; do
            echo "state-$domain-$seed --seed $seed --domain-name $domain --encoder-type state --total-timesteps 1e5"
        done
    done
    for body in Hopper Walker2d; do # with the next, the demonstrators of bc_transformer.py
        echo "demo-$body --env-id $body-v5 --encoder-type state --action-repeat 4 --gamma 0.98 --total-timesteps 4e5 --eval-every 4e4"
    done
    echo "demo-HalfCheetah --env-id HalfCheetah-v5 --encoder-type state --total-timesteps 1e5"
    three_step_runs | sed 's/$/ --n-step 3 --init-temperature 0.02 --actor-update-freq 1/'
}

three_step_runs() {
    for seed in 3 4; do
        echo "crop-$seed --seed $seed --domain-name cartpole"
        echo "no_aug-$seed --seed $seed --domain-name cartpole --data-augs no_aug"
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
