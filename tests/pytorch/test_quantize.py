"""`quantize_`, on trees of PyTorch's modules and on transformers' models."""

import copy
import pickle

import pytest

import floatx as fx

torch = pytest.importorskip("torch")
fxt = pytest.importorskip("floatx.torch")
nn, assert_close = torch.nn, torch.testing.assert_close

pytestmark = pytest.mark.filterwarnings("ignore:these weights are left dense")


def rounded(model, format):
    """A dense copy, with the weights that `quantize_` ought to give it."""
    twin = copy.deepcopy(model)
    for name, p in twin.named_parameters():
        if p.ndim > 1 and not name.endswith(("gate.weight", "router.weight", "bias")):
            is_turned = ".c_" in name or ("experts" in name and "Oss" in type(model).__name__)
            view = p.data.mT if is_turned else p.data
            view.copy_(fx.dequantize(fx.quantize(view, format)))
    return twin


def dense_model(kind, tiny):
    transformers = pytest.importorskip("transformers")
    if kind != "gpt_oss":
        return transformers.AutoModelForCausalLM.from_pretrained(tiny(kind), dtype=torch.float32)
    config = transformers.GptOssConfig(
        **dict(vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1),
        **dict(num_attention_heads=2, num_key_value_heads=1, head_dim=32, num_local_experts=4),
        **dict(num_experts_per_tok=2, initializer_range=0.2),
    )
    model = transformers.GptOssForCausalLM(config).eval()
    nn.init.normal_(model.model.layers[0].mlp.experts.gate_up_proj_bias)
    return model


@pytest.mark.parametrize("kind", ["smollm", "gpt2", "gemma3-global", "mixtral", "gpt_oss"])
def test_logits_gradients_and_saving(kind, tiny, tmp_path):
    model, ids = dense_model(kind, tiny), torch.randint(64, (2, 40))
    twin = rounded(model, "q4_0")
    assert fxt.quantize_(model, "q4_0") is model
    assert sum(p.numel() for p in model.parameters()) < twin.num_parameters() / 20
    ours, theirs = (m(ids, labels=ids) for m in (model, twin))
    assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
    (ours.loss + theirs.loss).backward()
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad, twin.get_parameter(name).grad, atol=1e-5, rtol=1e-3)

    model.save_pretrained(tmp_path, max_shard_size="10KB")
    for other in (fxt.load_model(tmp_path), copy.deepcopy(model)):
        assert torch.equal(other(ids).logits, ours.logits)
    fx.convert(tmp_path, dense := tmp_path.with_suffix(".dense"), to="float32")
    assert_close(type(twin).from_pretrained(dense).state_dict(), twin.state_dict(), atol=0, rtol=0)


def test_experts_that_are_partly_kept(tiny):
    model, ids = dense_model("mixtral", tiny), torch.randint(64, (1, 5))
    model = rounded(model, "q8_0")
    expected = model(ids).logits
    fxt.quantize_(model, "q8_0", overrides={"*.down_proj": "keep"})
    assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)


def test_tied_weights_stay_tied(tiny):
    model = fxt.quantize_(dense_model("smollm", tiny), "q4_0", overrides={"lm_head.*": "q8_0"})
    model.tie_weights()
    for twin in (model, copy.deepcopy(model).bfloat16(), pickle.loads(pickle.dumps(model))):
        head, table = twin.lm_head.qarray, twin.get_input_embeddings().qarray
        assert head.format == "q8_0" and head.data.data_ptr() == table.data.data_ptr()


def test_what_stays_dense_is_reported_with_the_reason():
    model = nn.ModuleDict(
        dict(
            fine=nn.Linear(64, 8),
            kept=nn.Linear(64, 8),
            ragged=nn.Linear(50, 8),
            convolution=nn.Conv1d(64, 8, 1),
            bounded=nn.Embedding(8, 64, max_norm=1),
            hooked=nn.Linear(64, 8),
            wide=nn.Linear(64, 8).double(),
        )
    )
    model["again"] = model.fine
    model.hooked.register_forward_hook(print)
    with pytest.warns(UserWarning) as caught:
        fxt.quantize_(model, "q4_0", overrides={"kept.*": "keep", "[fk]*": "int8"})
    assert str(caught.pop().message).split("\n  ")[1:] == [
        "ragged.weight: q4_0 needs rows of a multiple of 32, not 50",
        "convolution.weight: floatx has no packed Conv1d",
        "bounded.weight: max_norm rewrites the table",
        "hooked.weight: the layer has hooks, which would be lost",
        "wide.weight: it is torch.float64",
    ]
    assert [name for name, m in model.items() if isinstance(m, fxt.Linear)] == ["fine", "again"]
    assert model.again is model.fine and model.fine.qarray.scale.shape == (8, 1)


@pytest.mark.parametrize("format", [n for n, f in fx.formats().items() if "quantize" in f.verbs])
def test_a_format_keeps_the_weights_or_is_refused(format):
    model, x = nn.Sequential(nn.Linear(256, 8, bias=False)), torch.randn(16, 256)
    expected = model(x)
    if format in ("float8_e8m0fnu", "turbo2_tcq", "turbo3_tcq"):
        with pytest.raises((TypeError, ValueError), match="0.weight: "):
            fxt.quantize_(model, format)
    else:
        assert 0 < (fxt.quantize_(model, format)(x) - expected).norm() < 0.6 * expected.norm()


def test_a_module_that_reads_its_layers_weights():
    model, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(2, 5, 32)
    with torch.no_grad():
        expected = model(x)
        assert_close(fxt.quantize_(model, "q8_0")(x), expected, atol=0.02, rtol=0)
    assert isinstance(model.linear1, fxt.Linear)


def test_an_error_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(32, 8), nn.Linear(32, 8))
    model[1].weight.data[2, 3] = torch.nan
    with pytest.raises(ValueError, match="1.weight: "):
        fxt.quantize_(model, "q4_0")
    with pytest.raises(ValueError, match="'weight' matches no weight's whole name"):
        fxt.quantize_(model, "q4_0", overrides={"weight": "keep"})
    with pytest.raises(ValueError, match="does not encode"):
        fxt.quantize_(model, "gptq")
    with pytest.raises(ValueError, match="lone layer"):
        fxt.quantize_(model[0], "q4_0")
    assert [type(layer) for layer in model] == [nn.Linear] * 2


def test_peft(tiny):
    peft, ids = pytest.importorskip("peft"), torch.randint(64, (2, 9))
    dense = dense_model("smollm", tiny)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    theirs = peft.get_peft_model(rounded(dense, "q4_0"), copy.deepcopy(config))
    ours = peft.get_peft_model(fxt.quantize_(dense, "q4_0"), config)
    peft.set_peft_model_state_dict(ours, peft.get_peft_model_state_dict(theirs))
    for model in (ours, theirs):
        model(ids, labels=ids).loss.backward()
    grads = [{n: p.grad for n, p in m.named_parameters() if "lora" in n} for m in (ours, theirs)]
    assert len(grads[0]) == 28
    assert_close(*grads, atol=1e-5, rtol=1e-3)
    for is_safe in (False, True):
        with pytest.raises(TypeError, match="to merge an adapter"):
            ours.merge_adapter(safe_merge=is_safe)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_adapters_stay_trainable(tiny):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=32, target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(dense_model("smollm", tiny), config)
    n_trained, n_all = model.get_nb_trainable_parameters()
    with pytest.warns(UserWarning, match="it is an adapter's"):
        fxt.quantize_(model, "q8_0")
    assert model.get_nb_trainable_parameters()[0] == n_trained
    assert model.get_nb_trainable_parameters()[1] < n_all


def test_transformers_does_not_take_saved_codes_for_weights(tiny, tmp_path):
    model, ids = fxt.quantize_(dense_model("smollm", tiny), "int8"), torch.randint(64, (1, 5))
    (tmp_path / "quantize_config.json").write_text('{"quant_method": "of an earlier model"}')
    model.save_pretrained(tmp_path)
    assert not hasattr(model.config, "quantization_config")
    with pytest.raises(ValueError, match="quant_method"):
        type(model).from_pretrained(tmp_path)
    assert torch.equal(fxt.load_model(tmp_path)(ids).logits, model(ids).logits)


def test_saving_a_model_that_does_not_know_of_its_packed_part(tiny, tmp_path):
    model = dense_model("smollm", tiny)
    fxt.quantize_(model.model.layers, "q8_0")
    model.save_pretrained(tmp_path)
    with pytest.raises(fx.FormatError, match="on the whole model"):
        fxt.load_model(tmp_path)
