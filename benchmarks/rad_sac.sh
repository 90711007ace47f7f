#!/usr/bin/env bash
# Makes the runs behind results/rad_sac.csv. docs/sweeps.md has the options.
set -euo pipefail
cd "$(dirname "$0")/.."

runs() {
    for domain in cartpole finger reacher cheetah walker ball_in_cup; do
        echo "$domain-1 --domain-name $domain"
        echo "state-$domain-1 --domain-name $domain --encoder-type state"
    done
    for seed in 2 3 4 5; do
        echo "cartpole-$seed --domain-name cartpole --seed $seed"
    done
    for seed in 2 3; do
        echo "ball_in_cup-$seed --domain-name ball_in_cup --seed $seed"
    done
    for body in Hopper Walker2d; do
        echo "$body-1 --env-id $body-v5"
    done
    echo "beacon-1 --env-id solorl_tasks.beacon:Beacon-v0 --total-timesteps 12e3 --eval-every 4e3 --num-eval-episodes 50"
    meta_world="--env-id metaworld:Meta-World/MT1 --gamma 0.975 --env-kwargs"
    echo "reach-1 $meta_world '{\"env_name\": \"reach-v3\"}' --total-timesteps 6e4"
    echo "drawer-1 $meta_world '{\"env_name\": \"drawer-close-v3\", \"camera_name\": \"corner2\"}' --encoder-type pixel" \
        "--action-repeat 5 --learning-starts 4e3 --total-timesteps 3e4 --eval-every 15e3"
}

runs | python -m solorl_tools.sweep rad_sac.py --then "python benchmarks/collect.py rad_sac {} --out {}" "$@"
