"""Tokenizers, to GGUF and back. The oracles are `tokenizers`, llama.cpp and its recorded ids."""

import json
import unicodedata

import pytest

import floatx as fx
from files import edit_json
from floatx.checkpoint.contents import read_contents
from floatx.checkpoint.models.tokenizers import vocabulary, writing
from oracles import llama_cpp
from tiny_models import BYTE_LEVEL, N_ROWS, SENTENCEPIECE, TEMPLATE, TEXTS, dump, write_tokenizer

tokenizers = pytest.importorskip("tokenizers")

TEXT = "\n".join(TEXTS) + "<think>a<|unmarked|>b<|endoftext|>c"


@pytest.fixture
def model(copy):
    """A model's folder with a tokenizer of the given style."""

    def make(style):
        folder = copy("llama3")
        ids = write_tokenizer(style, folder)
        edit_json(folder / "config.json", lambda config: config.update(ids))
        (folder / "generation_config.json").unlink()
        return folder

    return make


def ids(folder, text):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def keys(folder, **options):
    """The tokenizer's metadata, by the ends of the keys, with the notes."""
    summary = fx.convert(folder, out := folder.with_suffix(".gguf"), **options)
    found = {key.split(".", 2)[-1]: value for key, value in fx.load(out).metadata.items()}
    out.unlink()
    return found | {"notes": summary.notes}


@pytest.mark.parametrize("style", [*BYTE_LEVEL, *SENTENCEPIECE])
def test_the_same_ids_on_both_sides_and_after_the_way_back(style, model, out, tmp_path):
    fx.convert(folder := model(style), out)
    assert fx.load(out).metadata["tokenizer.ggml.pre"] == (
        style if style in BYTE_LEVEL else "default"
    )
    text = TEXT + "<|end|>  \n d" * (style == "phi")
    fx.convert(out, back := tmp_path / "back")
    decomposed = unicodedata.normalize("NFD", text)
    assert [ids(back, t) for t in (text, decomposed)] == [
        ids(folder, t) for t in (text, decomposed)
    ]
    assert llama_cpp.ids(out, text) == ids(folder, text)


@pytest.mark.parametrize("absent", ["tokenizer.json", "tokenizer.model"])
@pytest.mark.parametrize("style", ["llama", "gemma"])
def test_either_file_of_sentencepiece_is_enough(style, absent, model, out):
    wanted, both = ids(folder := model(style), TEXT), keys(folder)
    (folder / absent).unlink()
    assert keys(folder) | {"scores": 0} == both | {"scores": 0}
    fx.convert(folder, out)
    assert llama_cpp.ids(out, TEXT) == wanted


@pytest.mark.parametrize(("scheme", "has_key"), [("first", False), ("never", True)])
def test_metaspace(scheme, has_key, model):
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    folder = model("llama")
    edit_json(
        folder / "tokenizer.json", lambda t: t.update(normalizer=None, pre_tokenizer=metaspace)
    )
    assert ("add_space_prefix" in (found := keys(folder))) == has_key
    assert ("a space after each special token" in "".join(found["notes"])) == (scheme == "first")


def test_a_vocabulary_that_was_extended_in_the_json_alone(model):
    folder = model("llama")

    def extend(tokenizer):
        tokenizer["model"]["vocab"] |= {f"new{i}": 600 + i for i in range(2)}

    edit_json(folder / "tokenizer.json", extend)
    assert keys(folder)["tokens"][600:603] == ["new0", "new1", "[PAD602]"]


def test_vocab_and_merges_alone(model):
    wanted = keys(folder := model("gpt-2"))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.model.save(str(folder))
    added = tokenizer.get_added_tokens_decoder()
    dump(folder / "added_tokens.json", {token.content: i for i, token in added.items()})
    (folder / "tokenizer.json").unlink()
    with pytest.raises(fx.FormatError, match="tokenizer_class 'PreTrainedTokenizerFast'"):
        keys(folder)
    edit_json(folder / "tokenizer_config.json", lambda c: c.update(tokenizer_class="GPT2Tokenizer"))
    assert keys(folder) == wanted


@pytest.mark.parametrize(
    "name", ["llama-spm", "llama-bpe", "qwen2", "phi-3", "gpt-2", "mpt", "starcoder", "refact"]
)
def test_published_vocabularies_give_their_recorded_ids(name):
    path = llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf"
    found = vocabulary.from_fields(read_contents(path).metadata, path, None)
    text = writing.files(found, 512, path)["tokenizer.json"].decode()
    tokenizer = tokenizers.Tokenizer.from_str(text)
    texts, recorded = (
        path.with_suffix(f".gguf.{end}").read_bytes().decode() for end in ("inp", "out")
    )
    texts = texts.split("\n__ggml_vocab_test__\n")[:-1]
    assert len(texts) > 40
    for text, line in zip(texts, recorded.splitlines(), strict=True):
        assert tokenizer.encode(text, add_special_tokens=False).ids == [*map(int, line.split())]


def test_added_tokens_of_sentencepiece(model):
    folder = model("gemma")
    dump(folder / "added_tokens.json", {"▁▁x": 610, "▁y": 611, " y": 612, "<beyond>": N_ROWS})
    found = keys(folder)
    assert found["tokens"][609:613] == ["[PAD609]", "  x", "▁y", " y"]
    assert found["token_type"][609:613] == [5, 4, 4, 4] and len(found["scores"]) == N_ROWS
    assert found["notes"] == ("the tokens ['<beyond>'] have no embedding, and are left out",)


@pytest.mark.parametrize("file", ["special_tokens_map.json", "tokenizer_config.json"])
def test_special_tokens_as_older_transformers_saved_them(file, model):
    (folder := model("llama")).joinpath("tokenizer.json").unlink()
    dump(folder / "tokenizer_config.json", {"eos_token": "</s>"})
    dump(folder / "added_tokens.json", {"[END]": 600, "[PAD]": 601, "[USER]": 602, "word": 603})
    named = {"eos_token": {"content": "[END]"}, "pad_token": "[PAD]"}
    dump(folder / file, named | {"additional_special_tokens": ["[USER]"]})
    found = keys(folder)
    assert (found["eos_token_id"], found["padding_token_id"]) == (600, 601)
    assert found["token_type"][600:604] == [3, 3, 3, 4]


def test_the_map_of_special_tokens_yields_to_a_newer_config(model):
    wanted = keys(folder := model("llama"))
    dump(folder / "special_tokens_map.json", {"eos_token": "<unk>"})
    assert keys(folder) == wanted


def test_ways_of_matching_that_llama_cpp_lacks_are_noted(model):
    folder = model("qwen2")
    edit_json(folder / "tokenizer.json", lambda t: t["added_tokens"][2].update(rstrip=True))
    (note,) = (found := keys(folder))["notes"]
    assert "ignores rstrip on ['<think>']" in note and "Phi" not in found["name"]


@pytest.mark.parametrize("style", ["llama", "gemma"])
def test_a_normalised_token_is_noted_just_where_its_ids_differ(style, model, out):
    tokenizer = tokenizers.Tokenizer.from_file(
        path := str((folder := model(style)) / "tokenizer.json")
    )
    tokenizer.add_tokens(["COVID-19"]), tokenizer.save(path)
    is_noted = "ignores normalized on ['COVID-19']" in "".join(fx.convert(folder, out).notes)
    assert is_noted == (style == "llama")
    assert is_noted == (llama_cpp.ids(out, "a COVID-19 b") != ids(folder, "a COVID-19 b"))


def test_generation_stops_where_it_did(model, out, tmp_path):
    folder = model("qwen2")
    eos = keys(folder)["eos_token_id"]
    sampling = {"top_k": 20, "top_p": 0.95, "temperature": 0.6}
    dump(folder / "generation_config.json", {"eos_token_id": [7, eos, 8.0, 9], **sampling})
    found = keys(folder)
    assert [found[f"{role}_token_id"] for role in ("eos", "eot", "eom")] == [eos, 7, 8]
    assert found["notes"] == (
        f"llama.cpp will not stop at {found['tokens'][9:10]}, as transformers does",
    )
    fx.convert(folder, out), fx.convert(out, tmp_path / "back")
    back = json.loads((tmp_path / "back" / "generation_config.json").read_text())
    assert back.items() >= (sampling | {"eos_token_id": [eos, 7, 8], "do_sample": True}).items()


def test_ids_that_the_user_gives_prevail(model, out, tmp_path):
    dump((folder := model("qwen2")) / "generation_config.json", {"eos_token_id": 9})
    found = keys(folder, config={"eos_token_id": [7, 8], "bos_token_id": 5})
    assert [found.get(f"{role}_token_id") for role in ("bos", "eos", "eot", "eom")] == [
        5,
        7,
        8,
        None,
    ]
    with pytest.raises(fx.FormatError, match="eos_token_id is 9999, where an id below"):
        keys(folder, config={"eos_token_id": 9999})
    with pytest.raises(fx.FormatError, match="eos_token_id is '<think>', where 1 integer"):
        keys(folder, config={"eos_token_id": "<think>"})
    fx.convert(folder, out), fx.convert(out, back := tmp_path / "back", config={"eos_token_id": 7})
    assert json.loads((back / "generation_config.json").read_text())["eos_token_id"] == 7


def test_a_frame_of_both_ends(model, out, tmp_path):
    folder = model("gpt-2")
    tokenizer = tokenizers.Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    special = [(token, tokenizer.token_to_id(token)) for token in ("<|unmarked|>", "<|endoftext|>")]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|unmarked|> $A <|endoftext|>", special_tokens=special
    )
    tokenizer.save(path)
    assert fx.convert(folder, out).notes == ("BOS is '<|unmarked|>', which the tokenizer adds",)
    fx.convert(out, tmp_path / "back")
    assert ids(folder, "a b") == ids(tmp_path / "back", "a b") == llama_cpp.ids(out, "a b")


def test_a_frame_that_the_two_files_dispute_is_noted(model):
    folder = model("qwen2")
    edit_json(folder / "tokenizer_config.json", lambda c: c.update(add_bos_token=True))
    (note,) = (found := keys(folder))["notes"]
    assert "add_bos_token in tokenizer_config.json" in note and not found["add_bos_token"]


def test_chat_templates(model, out, tmp_path):
    folder = model("qwen2")
    assert keys(folder)["chat_template"] == TEMPLATE
    listed = [{"name": "default", "template": " a\n"}, {"name": "tool_use", "template": "é"}]
    edit_json(folder / "tokenizer_config.json", lambda c: c.update(chat_template=listed))
    found = keys(folder)
    assert [found[k] for k in ("chat_template", "tool_use", "chat_templates")] == [
        *(" a\n", "é", ["tool_use"])
    ]
    fx.convert(folder, out), fx.convert(out, back := tmp_path / "back")
    assert json.loads((back / "tokenizer_config.json").read_text())["chat_template"] == listed
    by_name = {one["name"]: one["template"] for one in listed}
    edit_json(folder / "tokenizer_config.json", lambda c: c.update(chat_template=by_name))
    assert keys(folder) == found
    (folder / "chat_template.jinja").write_text("ü {{ x }}\n", "utf-8")
    assert keys(folder)["chat_template"] == "ü {{ x }}\n"


@pytest.mark.parametrize(
    ("style", "given", "name"),
    [
        ("qwen2", "Phi-3-like", "Phi 3-like"),
        ("phi", "mine", "mine (Phi-3)"),
        ("phi", "PHI3", "PHI3"),
    ],
)
def test_the_name_tells_llama_cpp_of_phi_3_or_does_not(style, given, name, model):
    folder = model(style)
    assert keys(folder.rename(folder.with_name(given)))["name"] == name


def step(tokenizer, i):
    return tokenizer["pre_tokenizer"]["pretokenizers"][i]


@pytest.mark.parametrize(
    ("style", "change", "message"),
    [
        ("qwen2", lambda t: step(t, 0)["pattern"].update(Regex=r"\w+"), r"pre_tokenizer.*w\+"),
        ("qwen2", lambda t: step(t, 0).update(behavior="Removed"), "pre_tokenizer is none of"),
        ("qwen2", lambda t: step(t, 1).update(add_prefix_space=True), "pre_tokenizer is none of"),
        ("qwen2", lambda t: t["model"].update(ignore_merges=True), "with ignore_merges"),
        ("smollm", lambda t: step(t, 0).update(individual_digits=False), "--pre-tokenizer"),
        ("gpt-2", lambda t: t.update(normalizer={"type": "Lowercase"}), "has 'Lowercase'"),
        ("gpt-2", lambda t: t.update(post_processor={"type": "BertProcessing"}), "BertProc"),
        ("gpt-2", lambda t: t["model"].update(type="WordPiece"), "'WordPiece'"),
        ("gpt-2", lambda t: t["model"].update(end_of_word_suffix="</w>"), "end_of_word_suffix"),
        ("gpt-2", lambda t: t["model"]["vocab"].update(new=N_ROWS), "vocab_size.*'new' at id 640"),
        ("gpt-2", lambda t: t["model"]["vocab"].update(new=3), "ids twice"),
        ("gpt-2", lambda t: t["model"]["vocab"].update({"\ud800": 630}), "not UTF-8"),
        ("gpt-2", lambda t: t["model"]["merges"].append(["a"]), r"merge \['a'\]"),
        ("gpt-2", lambda t: t["model"]["merges"].append(["a", "bc"]), "merge 'a bc'"),
        ("gpt-2", lambda t: t["added_tokens"][0].update(content="a"), "'a' has each of the ids"),
        ("gpt-2", lambda t: t["added_tokens"][0].update(id="x"), "id is 'x'"),
        ("llama", lambda t: t["model"].update(type="Unigram"), "'Unigram'"),
        ("llama", lambda t: t["model"].update(byte_fallback=False), "byte_fallback"),
        ("llama", lambda t: t.update(normalizer={"type": "NFKC"}), "has 'NFKC'"),
    ],
)
def test_what_llama_cpp_would_split_otherwise(style, change, message, model, out):
    (model := model(style)).joinpath("tokenizer.model").unlink(missing_ok=True)
    edit_json(model / "tokenizer.json", change)
    with pytest.raises(fx.FormatError, match=message):
        fx.convert(model, out)


def test_a_pre_tokenizer_that_the_user_names(model, out, tmp_path):
    folder = model("qwen2")
    edit_json(folder / "tokenizer.json", lambda t: step(t, 0)["pattern"].update(Regex=r"\w+"))
    assert "no pre-tokenizer 'lama3'" in keys(folder, pre_tokenizer="lama3")["notes"][0]
    assert not fx.convert(folder, out, pre_tokenizer="deepseek-llm").notes
    assert fx.load(out).metadata["tokenizer.ggml.pre"] == "deepseek-llm"
    with pytest.raises(fx.FormatError, match="'deepseek-llm'.*--pre-tokenizer"):
        fx.convert(out, tmp_path / "back")
    fx.convert(out, tmp_path / "back", pre_tokenizer="gpt-2")
    write_tokenizer("gpt-2", folder)  # whose vocabulary is the same
    assert ids(tmp_path / "back", TEXT) == ids(folder, TEXT)


def test_a_damaged_sentencepiece_model(model, out):
    path = model("llama") / "tokenizer.model"
    whole = path.read_bytes()
    unigram = whole.replace(b"\x18\x02\x20", b"\x18\x01\x20")
    for data in (b"", b"IQ== 0\nIg== 1\n", whole[:-3], whole[:1001], b"\xff" * 40, unigram):
        path.write_bytes(data)
        with pytest.raises(fx.FormatError, match="not a SentencePiece model|is Unigram"):
            fx.convert(path.parent, out)
