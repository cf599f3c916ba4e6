"""Under LoRA the embedding table and the head are frozen, so a token that they have never learnt needs more."""

from typing import Any

from tokenizers import Tokenizer

from common.data.tally import Tally
from recipes.shared.added_tokens import untrained_test
from recipes.shared.vlm.remarks import READ_TOKEN, WRITTEN_TOKEN

MOST_TOKENS_NAMED = 5


def unfreeze_for_new_tokens(start: Any, tally: Tally) -> None:
    """A table trains in full if the data, whose `tally` this is, has an added token without a trained row in it."""
    cfg, model, weights = start.cfg, start.model, start.weights
    if not cfg.lora_rank or "llm" not in cfg.rates() or start.chat.rules.guesses_by_name:
        return
    names = {weight: name for name, weight in model.named_parameters()}
    own_file = weights.path / "tokenizer.json"  # --processor-path may bring tokens that the model has never had
    for use, table in ((READ_TOKEN, model.parts.embedding.weight), (WRITTEN_TOKEN, model.parts.head.weight)):
        ids = sorted(int(counted.removeprefix(use)) for counted in tally if counted.startswith(use))
        if table.requires_grad or not ids:
            continue
        (key,) = model.stored_as(names[table], table.shape).keys
        is_untrained = untrained_test(weights, key)
        own = Tokenizer.from_file(str(own_file)) if own_file.is_file() and start.processor != weights.path else None
        if new := [id_ for id_ in ids if (own and own.id_to_token(id_) is None) or is_untrained(id_)]:
            table.requires_grad_(True)
            named = ", ".join(map(start.chat.tokenizer.id_to_token, new[:MOST_TOKENS_NAMED]))
            more = f" and {len(new) - MOST_TOKENS_NAMED:,} more" if new[MOST_TOKENS_NAMED:] else ""
            start.world.print(f"{key} trains in full beside the adapters, as it has no trained row for {named}{more}.")
