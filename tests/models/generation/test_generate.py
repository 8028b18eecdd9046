"""`generate` on the decoder. In FP32 it chooses the modules' tokens."""

import pytest
import torch
from transformers import DynamicCache, GenerationConfig, StoppingCriteria, pipeline

import fusequant as fq
from fusequant.models.generation import engine
from fusequant.models.generation.sampling import Loop
from tests.models.generation.support import assert_same, on_modules, patched, tokens
from tests.models.tiny import IDS, byte_tokenizer

MASK = (torch.arange(12) >= torch.tensor([[0], [5]])).long()
GREEDY = {"do_sample": False, "pad_token_id": 0, "max_new_tokens": 8}
WHOLE = {"return_dict_in_generate": True, "output_logits": True}


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


class Counting(StoppingCriteria):
    calls = 0

    def __call__(self, ids, scores):
        self.calls += 1
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)


@pytest.fixture
def loops(monkeypatch):
    """Has an entry for each run of our own loop."""
    runs, run = [], Loop.run
    monkeypatch.setattr(Loop, "run", lambda *given: runs.append(None) or run(*given))
    return runs


def assert_generates_alike(model, *arguments, **options):
    results = []
    for decoder in ("fused", "modules"):
        torch.manual_seed(1)
        with fq.set_decoder(decoder):
            results.append(fq.generate(model, *arguments, **GREEDY | WHOLE | options))
    ours, theirs = results
    assert ours.keys() == theirs.keys() and torch.equal(ours.sequences, theirs.sequences)
    assert ours.past_key_values.get_seq_length() == theirs.past_key_values.get_seq_length()
    assert_same(torch.stack(ours.logits, 1), torch.stack(theirs.logits, 1))
    return results


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.7, "min_new_tokens": 4},
        {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_tokens_are_chosen_stopped_and_streamed_as_transformers_does(device, options, loops):
    model, options = patched(device, "llama"), GREEDY | {"attention_mask": MASK, "max_new_tokens": 12} | options

    def run(**more):
        torch.manual_seed(1)
        extras = {"streamer": Streamer(), "stopping_criteria": [Counting()]}
        out = fq.generate(model, IDS, **options | more, **extras, **WHOLE)
        calls = extras["stopping_criteria"][0].calls
        return out.sequences.tolist(), extras["streamer"], calls, out.past_key_values.get_seq_length()

    stops = [row[17 + i % 2 * 2] for i, row in enumerate(run()[0])]
    ours = run(eos_token_id=stops)
    assert ours == on_modules(run, eos_token_id=stops) and len(ours[0][0]) < 24 and len(loops) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"attention_mask": MASK.flip(1)},
        {"attention_mask": MASK, "prefill_chunk_size": 5},
        {"position_ids": torch.arange(12)[None].repeat(2, 1) * 3},
        {"attention_mask": MASK, "num_beams": 3, "num_return_sequences": 2},
        {"guidance_scale": 2.0, "negative_prompt_ids": IDS[:, :4]},
    ],
    ids=lambda options: "+".join(options),
)
def test_other_ways_to_generate(device, options, stays_paged):
    assert_generates_alike(patched(device, "granitemoe"), IDS, **options)


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4", "qwen2"])
def test_beams_over_every_kind_of_cache(device, family, stays_paged):
    model, ids = patched(device, family), tokens(device, 1, 60)
    out = model.generate(ids, **GREEDY | WHOLE, num_beams=3, output_scores=True, length_penalty=0.0)
    scores = on_modules(model, out.sequences).logits[0, 59:-1].log_softmax(-1)
    assert scores.gather(1, out.sequences[:, 60:].T).sum().item() == pytest.approx(
        out.sequences_scores.item(), rel=1e-4
    )


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen2"])
def test_an_assistant_and_prompt_lookup_give_the_plain_tokens(device, family, stays_paged):
    model, ids, options = patched(device, family), tokens(device, 1, 20).repeat(1, 4), GREEDY | {"max_new_tokens": 12}
    expected = on_modules(model.generate, ids, **options)
    for more in (
        {"assistant_model": model},
        {"assistant_model": patched(device, family)},
        {"prompt_lookup_num_tokens": 4},
    ):
        assert torch.equal(model.generate(ids, **options, **more), expected)


def test_embeddings_hidden_states_and_no_cache(device, loops):
    model, ids = patched(device), IDS.to(device)
    assert_generates_alike(model, inputs_embeds=model.get_input_embeddings()(ids), attention_mask=MASK)
    assert len(loops) == 1
    ours, theirs = assert_generates_alike(model, ids, output_hidden_states=True)
    assert_same(ours.hidden_states[3][1], theirs.hidden_states[3][1])
    for options in ({"use_cache": False}, {"cache_implementation": "static"}):
        assert torch.equal(fq.generate(model, ids, **GREEDY, **options), ours.sequences)
    assert len(loops) == 2


@pytest.mark.parametrize("own", [False, True])
def test_a_second_turn_reads_only_its_new_tokens(device, own, stays_paged, loops):
    model = patched(device)
    cache = {"past_key_values": DynamicCache()} if own else {}
    first = fq.generate(model, IDS, attention_mask=MASK, **GREEDY | WHOLE, **cache)
    ids = torch.cat([first.sequences, tokens(device, 2, 6)], 1)
    mask = torch.cat([MASK, torch.ones(2, 14, dtype=torch.long)], 1).to(device)
    mask[0, 20:22] = 0
    expected = on_modules(model.generate, ids, attention_mask=mask, **GREEDY | WHOLE)
    ids[:, :19] = 0
    cache = cache or {"past_key_values": first.past_key_values}
    second = model.generate(ids, attention_mask=mask, **GREEDY | WHOLE, **cache)
    assert_same(torch.stack(second.logits, 1), torch.stack(expected.logits, 1))
    assert len(loops) == 2 and cache["past_key_values"].get_seq_length() == 33


def test_a_pipeline_and_stop_strings(device, loops):
    model, tokenizer = patched(device, vocab_size=256), byte_tokenizer()
    write = pipeline("text-generation", model, tokenizer=tokenizer, device=device)
    assert write("The sky", **GREEDY) == on_modules(write, "The sky", **GREEDY) and len(loops) == 1
    letters = tokenizer("abcdefgh").input_ids
    options = {"prefix_allowed_tokens_fn": lambda _, ids: [letters[len(ids) - 12]], "tokenizer": tokenizer}
    assert assert_generates_alike(model, IDS[:1], **options, stop_strings="cd")[0].sequences.shape[1] == 16
    assert len(loops) == 2


def test_hooks_on_the_model_and_its_head_see_every_step(loops):
    model = patched()
    for module in (model, model.model, model.lm_head):
        seen = []
        with module.register_forward_hook(lambda module, *_, seen=seen: seen.append(module)):
            model.generate(IDS, **GREEDY)
        assert seen == [module] * 8 and not loops


def test_fq_generate_takes_what_model_generate_does():
    model, config = patched(), GenerationConfig(**GREEDY)
    expected = model.generate(IDS, config)
    for arguments, named in (((IDS, config), {}), ((), {"inputs": IDS} | GREEDY), ((), {"input_ids": IDS} | GREEDY)):
        assert torch.equal(fq.generate(model, *arguments, **named), expected)
    assert torch.equal(fq.generate(model, IDS.to(torch.int32), config), expected)
    for named, message in (({"inputs": IDS, "input_ids": IDS}, "not as both"), ({"inputs": IDS > 9}, "integer")):
        with pytest.raises(fq.FuseQuantError, match=message):
            fq.generate(model, **named)


def test_graphs_and_pages_are_reused(device):
    model = patched(device, "llama", dtype=torch.bfloat16)
    runner, sizes = engine.runner_for(model.model), []
    for call in range(200 if device.type == "cuda" else 30):
        ids = torch.ones(1 + call % 3, 1 + call % 5 * 29, dtype=torch.long)
        fq.generate(model, ids, max_new_tokens=2 + call % 3, num_beams=1 + (call % 5 == 1))
        sizes.append(
            (runner.pool.version, len(runner.graphs.graphs), ids.to(device).is_cuda and torch.cuda.memory_allocated())
        )
    assert len(set(sizes[len(sizes) // 10 + 15 :])) == 1


def test_the_graph_that_was_used_longest_ago_makes_room(device, monkeypatch):
    monkeypatch.setattr("fusequant.runtime.decoder.graph_runner._MOST_GRAPHS", 2)
    model, ids = patched(device, "llama", dtype=torch.bfloat16), tokens(device, 3, 1)
    with torch.no_grad():
        logits = [model(ids[:batch]).logits for batch in (2, 1, 3, 2, 3, 1)]
    assert [shape.tokens for shape in engine.runner_for(model.model).graphs.graphs] == [3, 1]
    assert torch.equal(logits[1], logits[5])


@pytest.mark.gpu
def test_a_gpu_takes_it_unasked_and_says_once_when_it_does_not(caplog, loops):
    model = patched("cuda", recipe="fp8", dtype=torch.bfloat16)
    with fq.set_decoder("auto"):
        fq.generate(model, IDS, max_new_tokens=2)
        assert fq.report(model).decoder == "fused" and len(loops) == 1
        model.model.layers[0].self_attn.o_proj.register_forward_hook(lambda *_: None)
        fq.generate(model, IDS, max_new_tokens=3)
    assert caplog.text.count("leaves a call to the modules") == 1


def test_a_call_compares_the_model_once_and_builds_no_config(monkeypatch):
    """Each takes a large model a millisecond or more before its first token."""
    model, comparisons, is_current = patched(family="llama"), [], engine.Snapshot.is_current
    fq.generate(model, IDS, **GREEDY)
    with monkeypatch.context() as patch:
        patch.setattr(engine.Snapshot, "is_current", lambda self: comparisons.append(None) or is_current(self))
        patch.setattr(type(model.config), "__init__", lambda *_, **__: pytest.fail("built a config"))
        fq.generate(model, IDS, **GREEDY)
    assert len(comparisons) == 1
    model.config.temperature = 0.5
    with pytest.raises(ValueError, match="modified the pretrained model configuration"):
        fq.generate(model, IDS, **GREEDY)
