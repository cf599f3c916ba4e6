#!/usr/bin/env bash
# Anole-7B, every weight, on 1, 8, 16 or 64 GPUs of 80 GB. Not yet run at this size.
#
#   launch/settings/anole.sh 8 --data-path tokens.jsonl --save runs/anole
#   launch/settings/anole.sh 64 --data-path tokens.jsonl --save runs/anole
#
# Give your site's partition and account through SBATCH_PARTITION and SBATCH_ACCOUNT.
set -euo pipefail

# Fourteen rows a device, of about 1,080 tokens, are enough to hide communication.
case ${1:-} in
1) nodes=1 flags=(--global-batch-size 112 --offload) ;;
8) nodes=1 flags=(--global-batch-size 112) ;;
16) nodes=2 flags=(--global-batch-size 224 --shard-within-node) ;;
64) nodes=8 flags=(--global-batch-size 896 --shard-within-node) ;;
*) echo "usage: $0 1|8|16|64 --data-path FILE --save FOLDER [other flags]" >&2 && exit 2 ;;
esac
gpus=$(($1 / nodes))
shift

exec sbatch --nodes "$nodes" --gpus-per-node "$gpus" --cpus-per-task $((8 * gpus)) --mem 0 --time 4:00:00 \
    launch/slurm.sbatch train_anole.py --load leloy/Anole-7b-v0.1-hf \
    --row-format prompt "${flags[@]}" "$@"
