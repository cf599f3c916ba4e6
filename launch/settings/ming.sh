#!/usr/bin/env bash
# Ming-Lite-Omni v1.5, every language weight, on nodes of eight 80 GB GPUs. Not yet run at this size.
#
#   launch/settings/ming.sh 8 --data-path train.json --save runs/ming
#   launch/settings/ming.sh 16 --data-path train.json --save runs/ming
#
# Give your site's partition and account through SBATCH_PARTITION and SBATCH_ACCOUNT.
set -euo pipefail

# Sixteen samples a device, of about 1,000 tokens, are two full passes: enough to hide communication.
case ${1:-} in
8) nodes=1 flags=(--global-batch-size 128) ;;
16) nodes=2 flags=(--global-batch-size 256 --shard-within-node) ;;
*) echo "usage: $0 8|16 --data-path FILE --save FOLDER [other flags]" >&2 && exit 2 ;;
esac
shift

exec sbatch --nodes "$nodes" --gpus-per-node 8 --cpus-per-task 64 --mem 0 --time 4:00:00 \
    launch/slurm.sbatch train_ming_fsdp.py --load inclusionAI/Ming-Lite-Omni-1.5 \
    --micro-batch-tokens 8192 --recompute --lr 5e-6 "${flags[@]}" "$@"
