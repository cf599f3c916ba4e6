#!/usr/bin/env bash
# A 7B model from one of the original's workflows, on nodes of eight 80 GB GPUs. Not yet run at this size.
#
#   launch/settings/onegen.sh 8 --workflow workflow.json --save runs/onegen
#   launch/settings/onegen.sh 16 --workflow workflow.json --save runs/onegen
#
# Give your site's partition and account through SBATCH_PARTITION and SBATCH_ACCOUNT.
set -euo pipefail

# 64 records are the multi-hop workflows' batch on eight devices. Keeping it keeps the run the same.
case ${1:-} in
8) nodes=1 flags=() ;;
16) nodes=2 flags=(--shard-within-node) ;;
*) echo "usage: $0 8|16 --workflow FILE --save FOLDER [other flags]" >&2 && exit 2 ;;
esac
shift

exec sbatch --nodes "$nodes" --gpus-per-node 8 --cpus-per-task 64 --mem 0 --time 4:00:00 \
    launch/slurm.sbatch train_onegen.py --global-batch-size 64 --micro-batch-tokens 8192 --recompute false \
    "${flags[@]}" "$@"
