"""The releases of transformers that must read our tokenizers. `make test-tokenizers` installs and names them."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.exports import read_tokenizers

INSTALLED = "installed"
READERS = {INSTALLED: None} | {Path(path).name: path for path in os.environ.get("TOKENIZER_READERS", "").split()}
TEXTS = ["Who wrote it?", " Two  spaces,\n\n1234 café 🙂", "<s>[INST] Hi[/INST] Yes.</s>", "<|im_start|>user\nHi"]


def read_with(reader, requests):
    if reader == INSTALLED:
        return list(map(read_tokenizers.answer, requests))
    # -S hides the environment's own packages.
    command = [sys.executable, "-S", read_tokenizers.__file__]
    environment = os.environ | {"PYTHONPATH": READERS[reader], "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, input=json.dumps(requests), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout.splitlines()[-1])
    assert printed["library"].startswith(READERS[reader])
    return printed["answers"]
