#!/usr/bin/env bash
# Starts this node's share of a job. Run the same line on every node:
#
#   NODES=2 HEAD=first-node launch/node.sh train_ming_fsdp.py --load ... --save ...
#
# NODES      how many nodes take part (default 1)
# HEAD       the name or address of one of them, which all can reach (needed when NODES > 1)
# IS_HEAD    1 on that node and 0 elsewhere, if HEAD is not how it names itself
# PORT       a free port there (default 29400)
# PROCESSES  on each node (default: one for each accelerator, or 1)
# PYTHON     the interpreter (default: python)
set -euo pipefail

if (($# == 0)); then
    echo "usage: [NODES=2 HEAD=first-node] $0 train_RECIPE.py [its flags]" >&2
    exit 2
fi
python=${PYTHON:-python}
nodes=${NODES:-1}
processes=${PROCESSES:-$("$python" -c 'import torch; print(max(1, torch.accelerator.device_count()))')}

meeting=(--standalone)
if ((nodes > 1)) || [[ -n ${HEAD:-} ]]; then
    meeting=(
        --nnodes "$nodes" --rdzv-backend c10d --rdzv-id "${JOB_ID:-plainloop}"
        --rdzv-endpoint "${HEAD:?name the node on which the others meet}:${PORT:-29400}"
        --rdzv-conf "read_timeout=600${IS_HEAD:+,is_host=$IS_HEAD}"
    )
fi

# After a signal, torchrun kills its workers in 30 seconds, which is too soon for a large checkpoint.
# Older releases, such as 2.11, ignore this variable.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-900}
exec "$python" -m torch.distributed.run "${meeting[@]}" --nproc-per-node "$processes" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 "$@"
