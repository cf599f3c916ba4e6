"""Prints what the transformers on the path makes of some tokenizers. It imports nothing of ours, and no torch.

Its input is a JSON list of requests, each with a `folder`, `texts` and the `options` of `from_pretrained`.
"""

import json
import sys

import transformers


def describe(tokenizer, texts):
    return {
        "ids": [tokenizer.encode(text, add_special_tokens=False) for text in texts],
        "inputs": dict(tokenizer(texts[0])),  # with any BOS, and under the keys that `generate` would get
        "decoded": [tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) for text in texts],
        "size": len(tokenizer),
        "named_ids": [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id],
        "padding_side": tokenizer.padding_side,
        "chat_template": tokenizer.chat_template,
    }


def answer(request):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(request["folder"], **request["options"])
        return describe(tokenizer, request["texts"])
    except Exception as error:  # so that one tokenizer's failure hides no other's
        return {"error": repr(error)}


if __name__ == "__main__":
    print(json.dumps({"library": transformers.__file__, "answers": list(map(answer, json.load(sys.stdin)))}))
