import base64
import itertools
import json

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from common.errors import StartupError
from engine.models.tokenizer_files import load_tokenizer

SPECIAL = ["<unk>", "<s>", "</s>"]
# Tekken splits a word where its case changes, and the regex in some of Mistral's files does not.
BY_CASE, BY_WORD = r" ?\p{Lu}*\p{Ll}+|.", r" ?\p{L}+|."


def write(folder, name, **content):
    (folder / name).write_text(json.dumps(content))


def save_byte_level(folder, model_type, padding=0, special=SPECIAL):
    """Its one merge joins "aB". Its settings name a SentencePiece class, as DeepSeek's do."""
    unused = map("".join, itertools.islice(itertools.product("0123456789", repeat=6), padding))
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "aB", *unused]
    backend = Tokenizer(models.BPE({it: i for i, it in enumerate(pieces)}, [("a", "B")]))
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    by_word = pre_tokenizers.Split(Regex(BY_WORD), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([by_word, bytewise])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    backend.save(str(folder / "tokenizer.json"))
    write(folder, "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    write(folder, "config.json", model_type=model_type, transformers_version="4.50.0")


def save_tekken(folder):
    pieces = [*(bytes([byte]) for byte in range(256)), b"aB"]
    write(
        folder,
        "tekken.json",
        config={"pattern": BY_CASE, "default_vocab_size": 260, "default_num_special_tokens": 3},
        vocab=[
            {"rank": rank, "token_bytes": base64.b64encode(it).decode()}
            for rank, it in enumerate(pieces)
        ],
        special_tokens=[{"rank": rank, "token_str": it} for rank, it in enumerate(SPECIAL)],
    )


def test_a_byte_level_tokenizer_that_names_llama_s_class_keeps_its_spaces(tmp_path):
    save_byte_level(tmp_path, "llama")
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.tokenize("a b\n") == ["a", "Ġ", "b", "Ċ"]
    assert tokenizer.decode(tokenizer.encode("a é\n")) == "a é\n"


@pytest.mark.parametrize(
    ("model_type", "special", "expected"),
    [
        ("mistral", SPECIAL, ["a", "Ba"]),
        ("mistral", ["<|begin_of_text|>"], ["aBa"]),
        ("llama", SPECIAL, ["aBa"]),
    ],
)
def test_only_mistral_s_own_tokenizer_has_its_regex_corrected(
    tmp_path, model_type, special, expected
):
    save_byte_level(tmp_path, model_type, padding=100_000, special=special)
    words = load_tokenizer(tmp_path).backend_tokenizer.pre_tokenizer.pre_tokenize_str("aBa")
    assert [word for word, _ in words] == expected


def test_tekken_json_gives_the_regex_for_the_tokenizer_json_beside_it(tmp_path):
    save_byte_level(tmp_path, "mistral")
    assert load_tokenizer(tmp_path).tokenize("aBa") == ["aB", "a"]
    save_tekken(tmp_path)
    assert load_tokenizer(tmp_path).tokenize("aBa") == ["a", "B", "a"]


def test_tekken_json_alone_is_a_tokenizer_with_bos_and_eos(tmp_path):
    write(tmp_path, "config.json", model_type="mistral")
    save_tekken(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.backend_tokenizer.encode("aBa").ids == [1, *(3 + it for it in b"aBa")]
    assert tokenizer.eos_token_id == 2


@pytest.mark.parametrize("content", ["{", "[]", "[" * 100_000], ids=["cut", "list", "nested"])
@pytest.mark.parametrize("name", ["tokenizer_config.json", "added_tokens.json", "tekken.json"])
def test_a_damaged_file_is_named(tmp_path, name, content):
    save_byte_level(tmp_path, "mistral")
    (tmp_path / name).write_text(content)
    with pytest.raises(StartupError, match=f"{name} cannot be read as JSON"):
        load_tokenizer(tmp_path)
