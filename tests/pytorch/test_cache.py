"""`Cache` against transformers' own. In float32 it packs without loss, so the two must agree."""

import copy
import warnings

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
fxt = pytest.importorskip("floatx.torch")
assert_close = torch.testing.assert_close

SIZES = dict(
    vocab_size=50, hidden_size=128, intermediate_size=32, num_hidden_layers=2, head_dim=32,
    num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1, pad_token_id=0,
    bos_token_id=1, eos_token_id=None,
)  # fmt: skip
KINDS = {
    "llama": {},
    "mistral": {"sliding_window": 150},
    "gemma2": {"sliding_window": 20, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 140, "num_local_experts": 2, "num_experts_per_tok": 1},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
}


def build(kind="llama", attention=None, **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS.get(kind, {}) | changes)
    attention = attention or ("eager" if kind in ("gemma2", "gpt_oss") else "sdpa")
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.eval()


def prompts(*lengths):
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(2, 50, mask.shape) * mask, "attention_mask": mask.long()}


def generate(model, inputs, **options):
    return model.generate(
        **inputs, max_new_tokens=12, return_dict_in_generate=True, output_logits=True, **options
    )


def assert_same(ours, theirs):
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((290,), {}),
        ((160, 100, 2, 159), {}),
        ((160, 90), {"num_beams": 3}),
        ((160,), {"prompt_lookup_num_tokens": 6}),
    ],
    ids=["plain", "padded", "beams", "lookup"],
)
def test_generate(kind, lengths, options):
    model, inputs = build(kind), prompts(*lengths)
    expected = generate(model, inputs, **options)
    cache = fxt.Cache(model, "float32")
    assert_same(generate(model, inputs, cache=cache, **options), expected)
    assert cache.get_seq_length() == max(lengths) + 11
    assert_same(generate(model, inputs, **options), expected)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss"])
@torch.no_grad()
def test_a_prompt_in_parts(kind):
    model, inputs = build(kind), prompts(400, 330)
    ids, mask = inputs.values()
    expected, cache = model(**inputs).logits, fxt.Cache(model, "float32")
    for begin, end in ((0, 100), (100, 101), (101, 390), (390, 400)):
        logits = model(ids[:, begin:end], mask[:, :end], cache=cache).logits
        seen = mask[:, begin:end].bool()
        assert_close(logits[seen], expected[:, begin:end][seen], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_the_prompt_is_exact_and_the_rest_is_close(dtype):
    model, ids = build(initializer_range=0.05).to(dtype), prompts(1250)["input_ids"]
    cache, stock = fxt.Cache(model), transformers.DynamicCache()
    assert torch.equal(*(model(ids[:, :-1], cache=c).logits for c in (cache, stock)))
    ours, theirs = (model(ids[:, -1:], cache=c).logits for c in (cache, stock))
    assert ours.dtype == dtype and 0 < (ours - theirs).norm() < 0.1 * theirs.norm()
    assert cache.nbytes < 0.35 * sum(2 * layer.keys.nbytes for layer in stock.layers)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_a_padded_sequence_keeps_its_first_tokens_exact(attention):
    model, inputs = build(attention=attention), prompts(300, 250)
    cache, stock = fxt.Cache(model), transformers.DynamicCache()
    for each in (cache, stock):
        model(**inputs, cache=each)
    keys, _ = cache.layers[1].tokens.dequantize()
    assert torch.equal(keys[1, :, :4], stock.layers[1].keys[1, :, 50:54])
    with pytest.raises(ValueError, match="padded prompt cannot be cropped to 20"):
        cache.crop(-280)


@pytest.mark.parametrize(
    ("kind", "changes"), [("llama", {"is_causal": False}), ("hrm_text", {"prefix_lm": True})]
)
@torch.no_grad()
def test_tokens_that_see_later_ones(kind, changes):
    """HRM, like PaliGemma, asks the cache whether a call is the first."""
    model, ids = build(kind, **changes), prompts(20)["input_ids"]
    logits = []
    for cache in (transformers.DynamicCache(), fxt.Cache(model, "float32")):
        for part in ids.split([5, 15], dim=1):
            result = model(part, token_type_ids=torch.ones_like(part), cache=cache)
        logits.append(result.logits)
    assert_close(*logits, atol=1e-4, rtol=1e-4)


def test_cached_cross_attention_is_refused_and_not_skipped():
    config = transformers.MllamaTextConfig(**SIZES, cross_attention_layers=[1])
    model, ids = transformers.MllamaForCausalLM(config).eval(), prompts(9)["input_ids"]
    cache = fxt.Cache(model)
    model(ids, cross_attention_states=torch.ones(1, 7, 128), cache=cache)
    with pytest.raises(TypeError, match="a packed cache has none"):
        model(ids, cache=cache)


def test_a_copied_prefix_and_a_reset():
    model, inputs = build(), prompts(200)
    expected, prefix = generate(model, inputs), fxt.Cache(model, "float32")
    model(inputs["input_ids"][:, :180], cache=prefix)
    for _ in range(2):
        assert_same(generate(model, inputs, cache=copy.deepcopy(prefix)), expected)
    prefix.reset()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        assert_same(generate(model, inputs, past_key_values=prefix), expected)


def test_packed_weights_under_an_adapter():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    model, inputs = peft.get_peft_model(fxt.quantize_(build(), "q8_0"), config), prompts(170)
    expected = generate(model, inputs)
    assert_same(generate(model, inputs, cache=fxt.Cache(model, "float32")), expected)


def test_no_gradient_is_an_error_and_not_a_wrong_one():
    model, ids = build(), prompts(9)["input_ids"]
    model(ids, cache=(cache := fxt.Cache(model)))
    logits = model(ids, cache=cache).logits
    with pytest.raises(RuntimeError, match="has no gradient"):
        logits.sum().backward()


def test_refusals():
    model, ids = build(), prompts(9)["input_ids"]
    with pytest.raises(AttributeError, match="made for another model"):
        build()(ids, cache=fxt.Cache(model))
    with pytest.raises(RuntimeError, match="changes them before its attention"):
        (changing := build("diffllama"))(ids, cache=fxt.Cache(changing))
    with pytest.raises(ValueError, match="layers with no keys of their own"):
        fxt.Cache(build("llama", kv_sharing_modes=[None, "reuse"]))
    with pytest.raises(TypeError, match="no window="):
        fxt.Cache(model, window=3)
    with pytest.raises(ValueError, match="unknown format"):
        fxt.Cache(model, "tcq4")
    with pytest.raises(TypeError, match="must be a transformers model"):
        fxt.Cache(model.config)
    with pytest.raises(ValueError, match="multiple of 32, not 16"):
        (narrow := build(head_dim=16))(ids, cache=fxt.Cache(narrow))
    with pytest.raises(ValueError, match="does not let its attention be replaced"):
        fxt.Cache(build("mpt", "eager"))
