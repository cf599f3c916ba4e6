import json
import os

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.launcher import ROOT, launch

SCRIPT = "train_onegen.py"
REFERENCE = ROOT / "tests/reference/onegen"
UPSTREAM = ROOT.parent / "shared/upstream-data/onegen"
MODEL, WORKFLOW = REFERENCE / "model", REFERENCE / "workflow.json"
EXPECTED = json.loads((REFERENCE / "expected.json").read_text())
Q, D = "[Question Representation]", "[Document Fragment Representation]"


def train(save, *more, workflow=WORKFLOW, probe=None, as_the_original=True, **options):
    """From the reference folder, where the workflows' relative paths start."""
    flags = ("--workflow", workflow, "--save", save, "--num-workers", 0, *more)
    if as_the_original:
        flags += ("--append-eos", "false", "--val-split", "record")
    return launch(SCRIPT, *flags, probe=_InReferenceFolder(probe), **options)


class _InReferenceFolder:
    def __init__(self, probe):
        self.probe = probe

    def __call__(self):
        os.chdir(REFERENCE)
        if self.probe:
            self.probe()


def tool(name, *flags, **options):
    return launch(f"recipes.onegen.{name}", *flags, **options)


def edited_workflow(path, changes, source=WORKFLOW):
    """`changes` has dotted keys, such as train.optim."""
    workflow = json.loads(source.read_text())
    for name, value in changes.items():
        *sections, key = name.split(".")
        owner = workflow
        for section in sections:
            owner = owner[section]
        owner[key] = value
    path.write_text(json.dumps(workflow))
    return path


def record(question, answer, positive=(), negative=()):
    links = {"positive": list(positive), "negative": list(negative)}
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **links}]}


def document(uid, *sentences, marker=D):
    turns = [[{"role": "user", "content": one}, {"role": "assistant", "content": marker}] for one in sentences]
    return {"uid": uid, "messages": [message for turn in turns for message in turn]}


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Stock:
    """An export in transformers alone, with no cache and no packing."""

    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def vectors(self, ids):
        return torch.nn.functional.normalize(self.model.model(torch.tensor([ids])).last_hidden_state[0], dim=-1)

    def log_probs(self, ids):
        return self.model(torch.tensor([ids])).logits[0].log_softmax(-1)
