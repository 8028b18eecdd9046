"""Tiny models to serve, and what one request gets from `generate`."""

import torch
from tokenizers import AddedToken

import fusequant as fq
from tests.models.tiny import byte_tokenizer, tiny_model

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
# Nothing rounds but FP32 itself, so a batch can't tip a choice between two tokens.
EXACT = "--recipe", "nvfp4", "--dtype", "float32", "--device", "cpu"


def saved(folder, family="deepseek_v3", template=TEMPLATE, **changes):
    torch.manual_seed(0)
    tiny_model(family, **{"max_position_embeddings": 512} | changes).save_pretrained(folder)
    byte_tokenizer(template).save_pretrained(folder)
    return str(folder)


def alone(model, prompt, count, **options):
    ids = torch.tensor([prompt])
    options = {"do_sample": False, "attention_mask": torch.ones_like(ids)} | options
    return fq.generate(model, ids, max_new_tokens=count, **options)[0, len(prompt) :].tolist()


def reciting(pieces, template, special=()):
    """A model and a tokenizer that answer any prompt which ends in "!" with these pieces, each a token, and stop."""
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens([AddedToken(piece, normalized=False, special=piece in special) for piece in pieces])
    tokenizer.add_special_tokens({"eos_token": "<eos>"})
    model = tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=2048, num_hidden_layers=1)
    for parameter in model.parameters():
        parameter.data.zero_()
    model.model.norm.weight.data.fill_(1)
    chain = tokenizer.convert_tokens_to_ids(["!", *pieces, "<eos>"])
    for place, token in enumerate(chain[1:]):
        model.model.embed_tokens.weight.data[chain[place], place] = model.lm_head.weight.data[token, place] = 1
    return model, tokenizer
