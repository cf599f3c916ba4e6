"""A job for each recipe at its default rate from a bf16 base, and its objective as transformers alone computes it."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
import transformers as hf

from tests.anole import helpers as anole
from tests.grpo_audio import helpers as audio
from tests.grpo_audio import stock_models as audio_models
from tests.ming.helpers import record, write_records
from tests.onegen import helpers as onegen

END_OF_TURN, END_OF_TEXT = "<|im_end|>", "<|endoftext|>"
CHATS = [record(f"What is {n}?", f"It is {word}.") for n, word in enumerate(["a cat", "a dog", "red", "blue"])]
QUESTION = CHATS[0]["messages"][:1]


@dataclass
class Case:
    script: str
    model_class: type
    base: object
    flags: tuple
    loss: Callable  # of a model of transformers and the run folder; lower is better
    prompt: Callable | None = None  # from the run folder to the inputs of `generate`, for a chat model
    metric: str | None = None  # under which the run logs that loss, if it does


def write_base(folder, source, model_class, teach=None):
    """A tiny model with weights of a released one's size, in bf16, that knows only the end of a document.

    Its layers are wide, since the errors of rounding cancel only over many weights.
    """
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*", "generation_config.json"))
    config = hf.AutoConfig.from_pretrained(source)
    config.get_text_config().update({"intermediate_size": 8192, "initializer_range": 0.02})
    if model_class is hf.LlamaForCausalLM:  # without spare rows, which OneGen would cut off
        sizes = {"hidden_size": 384, "head_dim": 96, "intermediate_size": 768, "num_hidden_layers": 2}
        config.update(sizes | {"vocab_size": len(hf.AutoTokenizer.from_pretrained(source))})
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.float32)
    if teach:
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
        while (loss := teach(model)) > 0.7:  # it ends its answers, and has more to learn
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        end_of_text = hf.AutoTokenizer.from_pretrained(source).convert_tokens_to_ids(END_OF_TEXT)
        model.generation_config = hf.GenerationConfig(eos_token_id=end_of_text)
    model.bfloat16().save_pretrained(folder)
    return folder


def log_probs(model, inputs, ids):
    """Of `ids` after a prompt: (ids,)."""
    whole = torch.cat([inputs["input_ids"], torch.tensor([ids])], dim=1)
    logits = model(**{**inputs, "input_ids": whole, "attention_mask": torch.ones_like(whole)}).logits
    return logits[0, -len(ids) - 1 : -1].log_softmax(-1)[range(len(ids)), ids]


def chat_prompt(tokenizer, messages):
    return dict(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt"))


def answer_log_probs(model, tokenizer, chat, answer=None):
    ids = tokenizer.encode((answer or chat["messages"][1]["content"]) + END_OF_TURN, add_special_tokens=False)
    return log_probs(model, chat_prompt(tokenizer, chat["messages"][:1]), ids)


def chat_loss(model, tokenizer, chats=CHATS):
    return -torch.cat([answer_log_probs(model, tokenizer, chat) for chat in chats]).mean()


def write_chat_base(folder, llama):
    tokenizer = hf.AutoTokenizer.from_pretrained(llama)
    return write_base(folder, llama, hf.LlamaForCausalLM, lambda model: chat_loss(model, tokenizer))


def policy_loss(model, run, prompts):
    """GRPO's, on the completions that the run drew."""
    total = 0
    for group in onegen.read_lines(run / "completions.jsonl"):
        rewards = torch.tensor([one["reward"] for one in group["completions"]])
        for completion, reward in zip(group["completions"], rewards, strict=True):
            advantage = (reward - rewards.mean()) / (rewards.std() + 1e-4)
            total -= advantage * log_probs(model, prompts[group["row"]], completion["ids"]).mean()
    return total


def text_case(script, base, flags, loss, metric=None):
    def prompt(run):
        return chat_prompt(hf.AutoTokenizer.from_pretrained(run), QUESTION)

    return Case(script, hf.LlamaForCausalLM, base, flags, loss, prompt, metric)


def validated_on(path, records):
    return "--data-path", write_records(path, records), "--val-path", path


def sft(folder, base):
    tokenizer, flags = hf.AutoTokenizer.from_pretrained(base), validated_on(folder / "chats.jsonl", CHATS)
    return text_case("train_ming_fsdp.py", base, flags, lambda model, _: chat_loss(model, tokenizer), "loss")


def dpo(folder, base):
    tokenizer, start = hf.AutoTokenizer.from_pretrained(base), hf.LlamaForCausalLM.from_pretrained(base).float()

    def leads(model):
        chosen = [answer_log_probs(model, tokenizer, chat).sum() for chat in CHATS]
        rejected = [answer_log_probs(model, tokenizer, chat, "It is not.").sum() for chat in CHATS]
        return torch.stack(chosen) - torch.stack(rejected)

    def loss(model, _):
        return -F.logsigmoid(0.1 * (leads(model) - leads(start))).mean()

    flags = validated_on(folder / "pairs.jsonl", [chat | {"rejected_response": "It is not."} for chat in CHATS])
    return text_case("train_dpo.py", base, flags, loss, "loss")


def grpo(folder, base):
    tokenizer = hf.AutoTokenizer.from_pretrained(base)
    prompts = [chat_prompt(tokenizer, chat["messages"][:1]) for chat in CHATS]
    data = write_records(folder / "prompts.jsonl", [{"prompt": chat["messages"][:1]} for chat in CHATS])
    flags = ("--data-path", data, *audio.SHORT)
    return text_case("train_grpo.py", base, flags, partial(policy_loss, prompts=prompts))


def onegen_case(folder, base):
    """The answers hold the new token, so that its rows count too."""
    chats = [onegen.record(f"What is {n}?", f"It is a cat.{onegen.Q}", [n], [[4 + n]]) for n in range(4)]
    documents = write_records(folder / "db.jsonl", [onegen.document(n, f"Fact {n}.") for n in range(8)])
    flags = (*validated_on(folder / "chats.jsonl", chats), "--db-path", documents, "--n-neg-per-pos", 1)
    flags += ("--new-tokens", onegen.Q, "a cat", onegen.D, "a dog")
    flags += ("--query-markers", onegen.Q, "--document-markers", onegen.D)

    def loss(model, run):
        tokenizer = hf.AutoTokenizer.from_pretrained(run)
        targets = [answer_log_probs(model, tokenizer, chat)[:-1] for chat in chats]  # but what follows a marker
        for number in range(8):
            fact = tokenizer(f"Fact {number}.", add_special_tokens=False, return_tensors="pt")
            targets.append(log_probs(model, fact, [tokenizer.convert_tokens_to_ids(onegen.D)]))
        return -torch.cat(targets).mean()

    return text_case(onegen.SCRIPT, base, flags, loss, "generation_loss")


def anole_case(folder, _):
    model_class = hf.ChameleonForConditionalGeneration

    def loss(model, _):
        """Through the head itself, since the model's own logits leave the pictures' codes out."""
        losses = []
        for one in anole.RECORDS:
            ids = torch.tensor(one["text_tokens"] + one["image_tokens"])
            hidden = model.get_decoder()(ids[None]).last_hidden_state[0]
            losses.append(F.cross_entropy(model.lm_head(hidden[:-1]), ids[1:], reduction="none"))
        return torch.cat(losses).mean()

    base = write_base(folder / "base", anole.HUB, model_class)
    flags = validated_on(folder / "tokens.jsonl", anole.RECORDS)
    return Case(anole.SCRIPT, model_class, base, flags, loss, metric="loss")


def grpo_audio(folder, _):
    model_class, stock = hf.Qwen2AudioForConditionalGeneration, audio_models.Stock(audio.MODEL)
    sound = audio_models.write_sound(folder / "sound.wav", 0.5)
    questions = [[audio_models.says("user", sound, f"What is {n}?")] for n in range(4)]
    prompts = [stock.inputs(messages) for messages in questions]
    answer = stock.processor.tokenizer.encode(f"a dog{END_OF_TURN}")
    base = write_base(folder / "base", audio.MODEL, model_class, lambda m: -log_probs(m, prompts[0], answer).mean())
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": 0}))

    def loss(model, run):
        """transformers pads the one sound to 30 s, so its encoder's result is reused."""
        tower, results = model.model.audio_tower, []
        hook = tower.register_forward_hook(lambda module, inputs, result: results.append(result))
        model(**prompts[0])
        hook.remove()
        with patch.object(tower, "forward", return_value=results[0]):
            return policy_loss(model, run, prompts)

    data = write_records(folder / "rows.jsonl", [{"messages": messages, "solution": "a"} for messages in questions])
    flags = ("--data-path", data, "--conversations", *audio.SHORT)
    return Case(audio.SCRIPT, model_class, base, flags, loss, lambda _: prompts[0])


CASES = {"ming": sft, "dpo": dpo, "grpo": grpo, "onegen": onegen_case, "anole": anole_case, "grpo_audio": grpo_audio}
