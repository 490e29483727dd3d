"""A folder's tokenizer: its learned tokens, those added to them, their roles, and the templates."""

import re
from pathlib import Path
from typing import NamedTuple

from floatx._base.errors import FormatError
from floatx.checkpoint.files import llama_cpp
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import brief, read_json
from floatx.checkpoint.models.blueprint import Blueprint
from floatx.checkpoint.models.values import objects, text

from . import pieces, splitting
from .vocabulary import ENDINGS, PHI3_KEEPS_SPACES, SPACE, Kind, Vocabulary

OPTIONS = "tokenizer_config.json"
_ADDED, _JINJA, _TEMPLATE_JSON = "added_tokens.json", "chat_template.jinja", "chat_template.json"
_SPECIAL, _MORE_JINJA = "special_tokens_map.json", "additional_chat_templates/*.jinja"
FILES = (*pieces.FILES, OPTIONS, _SPECIAL, _ADDED, _JINJA, _TEMPLATE_JSON, _MORE_JINJA)

_ROLES = ("bos", "eos", "unk", "pad", "sep", "mask")
_ADDED_SCORE = -1000.0
_WAYS = ("lstrip", "rstrip", "single_word", "normalized")
# Publishers often leave these unmarked, and llama.cpp would then print them.
_LOOKS_SPECIAL = re.compile(
    r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL
)


class _Added(NamedTuple):
    content: str
    is_special: bool
    ways: frozenset[str]
    """Those of `_WAYS` in which it is matched."""


def read(
    folder: Path, model: Blueprint, generation: Settings, pre: str | None
) -> tuple[Vocabulary, list[str]]:
    """It has one token for each row of the embeddings. With notes for the user."""
    tokenizer, options = read_if_there(folder / pieces.JSON), read_if_there(folder / OPTIONS)
    if "added_tokens_decoder" not in options.values:  # as in transformers
        options.values |= read_if_there(folder / _SPECIAL).values
    usual_class = {"gpt2": "GPT2Tokenizer"}.get(model.family.architecture, "")
    class_name = text(options, "tokenizer_class") or usual_class
    vocabulary = pieces.read(folder, tokenizer, class_name, model.n_tokens, pre)
    vocabulary.require_merges_of_tokens(folder)
    added = _added(folder, tokenizer, options)
    added |= _declared_special(vocabulary, added, options)
    notes = _fit(vocabulary, added, model)
    added = {i: token for i, token in added.items() if i < model.n_tokens}
    _add(vocabulary, added)
    notes += _match(vocabulary, added) + _spacing(tokenizer)
    _give_roles(vocabulary, options, model)
    generation = model.config if "eos_token_id" in model.amended else generation
    notes += _frame(vocabulary, tokenizer, options) + _end(vocabulary, model.config, generation)
    if "clean_up_tokenization_spaces" in options.values:
        vocabulary.cleans_spaces = options.flag("clean_up_tokenization_spaces")
    vocabulary.templates = templates(folder, options)
    vocabulary.require_sound(folder)
    if vocabulary.pre not in llama_cpp.PRE_TOKENIZERS:
        notes.append(
            f"llama.cpp ({llama_cpp.VERSION}) has no pre-tokenizer {brief(vocabulary.pre)}, and "
            "will not load the file"
        )
    return vocabulary, notes


def read_if_there(path: Path) -> Settings:
    return Settings(read_json(path) if path.exists() or path.is_symlink() else {}, path)


def _added(folder: Path, tokenizer: Settings, options: Settings) -> dict[int, _Added]:
    """By id. The files that came later in transformers' history prevail."""
    listed = read_if_there(folder / _ADDED)
    found = [Settings({"id": i, "content": t}, listed.place) for t, i in listed.values.items()]
    decoder = options.section("added_tokens_decoder")
    for key in decoder.values:
        number = int(key) if key.isdecimal() else key
        found.append(Settings(decoder.section(key).values | {"id": number}, options.place))
    # A token that is normalised gets the space that a text does, and takes one from before it.
    normalisers = [step.word("type") for step in splitting.steps(tokenizer, "normalizer")]
    ways = [way for way in _WAYS if way != "normalized" or "prepend" in normalisers]
    added: dict[int, _Added] = {}
    for token in found + objects(tokenizer, "added_tokens"):
        if (i := token.integer("id")) is None or i < 0:
            raise token.error("id", "where the id of an added token is expected")
        is_special = token.flag("special") or (i in added and added[i].is_special)
        added[i] = _Added(text(token, "content"), is_special, frozenset(filter(token.flag, ways)))
    return {i: token for i, token in added.items() if token.content}


def _declared_special(
    vocabulary: Vocabulary, added: dict[int, _Added], options: Settings
) -> dict[int, _Added]:
    """A token that the options name is special, whether or not it is listed so elsewhere."""
    named = [options.values.get(f"{role}_token") for role in _ROLES]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = options.values.get(key)
        named += more.values() if isinstance(more, dict) else more if isinstance(more, list) else ()
    wanted = set(map(_content, named))
    plain = {
        i: _Added(t, True, frozenset()) for i, t in enumerate(vocabulary.tokens) if t in wanted
    }
    found = (plain | added).items()
    return {i: token._replace(is_special=True) for i, token in found if token.content in wanted}


def _content(token: object) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _fit(vocabulary: Vocabulary, added: dict[int, _Added], model: Blueprint) -> list[str]:
    """Drops added tokens that have no embedding. A learned one shows the wrong tokenizer."""
    n_rows = model.n_tokens
    for i in range(n_rows, len(vocabulary.tokens)):
        if i not in added and vocabulary.kinds[i] != Kind.UNUSED:
            raise model.config.error(
                "vocab_size", f"but the tokenizer has {brief(vocabulary.tokens[i])} at id {i}"
            )
    for column in (vocabulary.tokens, vocabulary.kinds, vocabulary.scores or []):
        del column[n_rows:]
    beyond = [token.content for i, token in added.items() if i >= n_rows]
    return [f"the tokens {brief(beyond)} have no embedding, and are left out"] if beyond else []


def _add(vocabulary: Vocabulary, added: dict[int, _Added]) -> None:
    taken = {*vocabulary.tokens, *(token.content for token in added.values())}
    for i, (content, is_special, _) in added.items():
        is_control = is_special or _LOOKS_SPECIAL.fullmatch(content)
        if vocabulary.scores is not None:
            vocabulary.scores[i] = _ADDED_SCORE
            # llama.cpp looks for these before it marks the spaces.
            if not is_control and (spaced := content.replace(SPACE, " ")) not in taken:
                taken.add(content := spaced)
        vocabulary.tokens[i] = content
        vocabulary.kinds[i] = Kind.CONTROL if is_control else Kind.USER_DEFINED


def _match(vocabulary: Vocabulary, added: dict[int, _Added]) -> list[str]:
    """llama.cpp has only Phi-3's way, and fails to load it without Phi-3's tokens."""
    ways = {t.content: t.ways for t in added.values() if t.ways}
    stripping = {t for t, way in ways.items() if "rstrip" in way and t not in PHI3_KEEPS_SPACES}
    if stripping and {*PHI3_KEEPS_SPACES, "</s>"} <= set(vocabulary.tokens):
        vocabulary.strips_spaces = True
        ways |= {token: ways[token] - {"rstrip"} for token in stripping}
    if not (lost := [token for token, way in ways.items() if way]):
        return []
    names = " and ".join(name for name in _WAYS if any(name in way for way in ways.values()))
    return [f"llama.cpp ignores {names} on {brief(lost)}, so text beside them may get other ids"]


def _spacing(tokenizer: Settings) -> list[str]:
    if all(
        s.word("prepend_scheme") != "first" for s in splitting.steps(tokenizer, "pre_tokenizer")
    ):
        return []
    return ["llama.cpp puts a space after each special token, where this tokenizer puts none"]


def _give_roles(vocabulary: Vocabulary, options: Settings, model: Blueprint) -> None:
    """The user's word comes first, then the tokenizer's, then the config's."""
    for role in _ROLES:
        token, key = _content(options.values.get(f"{role}_token")), f"{role}_token_id"
        if token and token in vocabulary.tokens and key not in model.amended:
            vocabulary.ids[role] = vocabulary.tokens.index(token)
        elif ids := _ids(model.config, role, vocabulary):
            vocabulary.ids[role] = ids[0]
        elif key in model.amended and key in model.config.values:
            raise model.config.error(key, f"where an id below {model.n_tokens} is expected")


def _ids(config: Settings, role: str, vocabulary: Vocabulary) -> list[int]:
    """Configs have -1, and ids past the end, for a token that the model lacks."""
    given = config.values.get(key := f"{role}_token_id")
    ids = config.integers(key, len(given) if isinstance(given, list) else 1) or ()
    return [i for i in ids if 0 <= i < len(vocabulary.tokens)]


def _frame(vocabulary: Vocabulary, tokenizer: Settings, options: Settings) -> list[str]:
    """Finds whether a text gets a token before it, and one after."""
    steps = splitting.steps(tokenizer, "post_processor")
    if not steps:
        is_llamas = not tokenizer and vocabulary.scores is not None
        vocabulary.adds_bos = options.flag("add_bos_token", is_llamas) and "bos" in vocabulary.ids
        vocabulary.adds_eos = options.flag("add_eos_token")
        return []
    before: list[str] = []
    after: list[str] = []
    for step in steps:
        if step.word("type") not in ("bytelevel", "templateprocessing"):
            raise step.error("type", "a post_processor that llama.cpp would not follow")
        side = before
        for item in objects(step, "single"):
            if "Sequence" in item.values:
                side = after
            else:
                side.append(text(item.section("SpecialToken"), "id"))
    notes = []
    for role, tokens in {"bos": before, "eos": after}.items():
        if len(tokens) > 1 or not all(token in vocabulary.tokens for token in tokens):
            raise FormatError(
                f"{tokenizer.place}: the post_processor adds {brief(tokens)} at one end of a text, "
                "where llama.cpp can add one token of the vocabulary"
            )
        if options.flag(key := f"add_{role}_token", bool(tokens)) != bool(tokens):
            notes.append(f"{key} in {OPTIONS} is at odds with {pieces.JSON}, which prevails")
        for i in map(vocabulary.tokens.index, tokens):
            if vocabulary.ids.get(role, i) != i:
                notes.append(f"{role.upper()} is {brief(tokens[0])}, which the tokenizer adds")
                if role == "eos":
                    vocabulary.ids["eot"] = vocabulary.ids["eos"]
            vocabulary.ids[role] = i
    vocabulary.adds_bos, vocabulary.adds_eos = bool(before), bool(after)
    return notes


def _end(vocabulary: Vocabulary, config: Settings, generation: Settings) -> list[str]:
    """Has llama.cpp stop wherever transformers does. It has keys for three tokens."""
    wanted = dict.fromkeys(_ids(generation, "eos", vocabulary) or _ids(config, "eos", vocabulary))
    if "eos" not in vocabulary.ids and not wanted:
        raise config.error(
            "eos_token_id",
            "and the tokenizer names no eos_token, so llama.cpp would stop at a token of its own "
            "choice; pass --config eos_token_id=ID",
        )
    for role in ("eos", "eot", "eom"):
        stated = [vocabulary.ids.get(name) for name in ("eos", "eot", "eom")]
        unknown = [i for i in wanted if i not in stated]
        unknown = [i for i in unknown if role == "eos" or vocabulary.tokens[i] not in ENDINGS]
        if unknown and role not in vocabulary.ids:
            vocabulary.ids[role] = unknown.pop(0)
    left = [vocabulary.tokens[i] for i in unknown]
    return [f"llama.cpp will not stop at {brief(left)}, as transformers does"] if left else []


def templates(folder: Path, options: Settings) -> dict[str, str]:
    """As in transformers, files of their own come first."""
    files = {path.stem: path for path in sorted(folder.glob(_MORE_JINJA))}
    files |= {"default": folder / _JINJA} if (folder / _JINJA).exists() else {}
    if files:
        return {name: path.read_text("utf-8", "surrogateescape") for name, path in files.items()}
    holder = (
        options if "chat_template" in options.values else read_if_there(folder / _TEMPLATE_JSON)
    )
    if isinstance(holder.values.get("chat_template"), list):
        return {text(t, "name"): text(t, "template") for t in objects(holder, "chat_template")}
    if isinstance(holder.values.get("chat_template"), dict):
        named = holder.section("chat_template")
        return {name: text(named, name) for name in named.values}
    return {"default": template} if (template := text(holder, "chat_template")) else {}
