#!/usr/bin/env bash
# A 7B model from one of the original's workflows, on 1, 8, 16 or 64 GPUs of 80 GB. Not yet run at this size.
#
#   launch/settings/onegen.sh 8 --workflow workflow.json --save runs/onegen
#   launch/settings/onegen.sh 64 --workflow workflow.json --save runs/onegen
#
# Give your site's partition and account through SBATCH_PARTITION and SBATCH_ACCOUNT.
set -euo pipefail

# 64 records are the multi-hop workflows' batch on eight devices. Up to 16 devices keep it, and so give the same run.
case ${1:-} in
1) nodes=1 flags=(--offload) ;;
8) nodes=1 flags=() ;;
16) nodes=2 flags=(--shard-within-node) ;;
64) nodes=8 flags=(--global-batch-size 512) ;;
*) echo "usage: $0 1|8|16|64 --workflow FILE --save FOLDER [other flags]" >&2 && exit 2 ;;
esac
gpus=$(($1 / nodes))
shift

exec sbatch --nodes "$nodes" --gpus-per-node "$gpus" --cpus-per-task $((8 * gpus)) --mem 0 --time 4:00:00 \
    launch/slurm.sbatch train_onegen.py --global-batch-size 64 --recompute false "${flags[@]}" "$@"
