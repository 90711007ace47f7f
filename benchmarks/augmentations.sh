#!/usr/bin/env bash
# RAD's two claims: the return by augmentation, and how much of it survives changed looks. docs/looks.md has the results.
set -euo pipefail
cd "$(dirname "$0")/.."

augmentations="no_aug crop translate crop-cutout_color crop-rand_conv"

runs() {
    for domain in cartpole ball_in_cup; do
        for augs in $augmentations; do
            for seed in 1 2 3; do
                run=$domain-$augs-$seed
                echo "$run --domain-name $domain --data-augs $augs --seed $seed"
                for look in colours background camera; do
                    for level in easy hard; do
                        echo "$run-$look-$level --eval-only --run-dir @$run --env-kwargs '{\"$look\": \"$level\"}'"
                    done
                done
            done
        done
    done
}

names=$(for augs in $augmentations; do printf 'data_augs=%s %s ' "$augs" "$augs"; done)
names+=$(for look in {colours,background,camera}={easy,hard}; do printf "%s '%s' " "$look" "${look/=/, }"; done)

runs | python -m solorl_tools.sweep rad_sac.py --folder runs/augmentations \
    --then "python benchmarks/collect.py rad_sac {} --out {}" \
    --then "python -m solorl_tools.report {} --out {}/report --width 6.75 --rename $names" "$@"
