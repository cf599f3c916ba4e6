#!/usr/bin/env bash
# Anole-7B, every weight, on nodes of eight 80 GB GPUs. Not yet run at this size.
#
#   launch/settings/anole.sh 8 --data-path tokens.jsonl --save runs/anole
#   launch/settings/anole.sh 16 --data-path tokens.jsonl --save runs/anole
#
# Give your site's partition and account through SBATCH_PARTITION and SBATCH_ACCOUNT.
set -euo pipefail

# Fourteen rows a device, of about 1,080 tokens, are two full passes: enough to hide communication.
case ${1:-} in
8) nodes=1 flags=(--global-batch-size 112) ;;
16) nodes=2 flags=(--global-batch-size 224 --shard-within-node) ;;
*) echo "usage: $0 8|16 --data-path FILE --save FOLDER [other flags]" >&2 && exit 2 ;;
esac
shift

exec sbatch --nodes "$nodes" --gpus-per-node 8 --cpus-per-task 64 --mem 0 --time 4:00:00 \
    launch/slurm.sbatch train_anole.py --load leloy/Anole-7b-v0.1-hf \
    --row-format prompt --micro-batch-tokens 8192 "${flags[@]}" "$@"
