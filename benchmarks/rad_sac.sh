#!/usr/bin/env bash
# Makes the runs behind results/rad_sac.csv, but for those on a GPU. docs/sweeps.md has the options.
set -euo pipefail
cd "$(dirname "$0")/.."

runs() {
    echo "paper-1 --domain-name cartpole --preset paper --batch-size 128 --total-timesteps 1e5" # the longest
    for seed in 1 2 3; do
        for domain in cartpole finger reacher cheetah walker ball_in_cup; do
            echo "$domain-$seed --domain-name $domain --seed $seed"
            echo "state-$domain-$seed --domain-name $domain --encoder-type state --seed $seed"
        done
    done
    for seed in 4 5; do
        echo "cartpole-$seed --domain-name cartpole --seed $seed"
    done
    echo "pendulum-1 --domain-name pendulum --task-name swingup"
    echo "hopper-stand-1 --domain-name hopper --task-name stand"
    for domain in cartpole cheetah ball_in_cup; do
        echo "no-colours-$domain-1 --domain-name $domain --num-colours 0"
    done
    for domain in cheetah ball_in_cup; do
        echo "no-model-$domain-1 --domain-name $domain --model-weight 0"
    done
    for domain in cartpole ball_in_cup; do
        echo "unheld-$domain-41 --domain-name $domain --random-hold 1 --seed 41"
    done
    echo "untrained-cheetah-1 --domain-name cheetah --detach-encoder"
    echo "unheld-finger-41 --domain-name finger --random-hold 1 --seed 41 --total-timesteps 6e4"
    for seed in 1 2; do
        for body in Hopper Walker2d HalfCheetah; do
            echo "$body-$seed --env-id $body-v5 --seed $seed"
        done
    done
    echo "beacon-1 --env-id solorl_tasks.beacon:Beacon-v0 --total-timesteps 12e3 --eval-every 4e3 --num-eval-episodes 50"
    meta_world="--env-id metaworld:Meta-World/MT1 --gamma 0.975 --env-kwargs"
    echo "reach-1 $meta_world '{\"env_name\": \"reach-v3\"}' --total-timesteps 6e4"
    echo "drawer-1 $meta_world '{\"env_name\": \"drawer-close-v3\", \"camera_name\": \"corner2\"}' --encoder-type pixel" \
        "--action-repeat 5 --learning-starts 4e3 --total-timesteps 3e4 --eval-every 15e3"
}

runs | python -m solorl_tools.sweep rad_sac.py --then "python benchmarks/collect.py rad_sac {} --out {}" "$@"
