#!/usr/bin/env bash
# launch/node.sh on Ascend NPUs; it takes the same variables. This has not run on an NPU.
#
#   CANN_ENV=/path/to/ascend-toolkit/set_env.sh launch/ascend.sh train_ming_fsdp.py --load ... --save ...
#
# CANN_ENV is not needed if your shell has already read that file.
set -eo pipefail

if [[ -n ${CANN_ENV:-} ]]; then
    # shellcheck source=/dev/null
    source "$CANN_ENV" # it reads variables that may be unset, hence no `set -u`
fi
if ! "${PYTHON:-python}" -c 'import sys, torch, torch_npu; sys.exit(not torch.npu.is_available())'; then
    echo "error: no NPU is usable. Set CANN_ENV, and install with: pip install '.[npu]'" >&2
    exit 1
fi
exec "$(dirname "$0")/node.sh" "$@"
