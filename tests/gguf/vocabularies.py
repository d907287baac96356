"""Small vocabularies of the kinds that are not byte-level, trained by their own libraries, and their GGUF keys."""

import io
import json
from functools import cache

import sentencepiece
import tokenizers
from gguf import TokenType

from foredraft.checkpoint.config import Config
from foredraft.checkpoint.gguf.vocabulary import Vocabulary
from foredraft.text import Tokenizer

CORPUS = [
    "the rain in the hills ran into the river, and the river ran to the sea",
    "there and then  another thinner   string",
    "    return the other one in line",
] * 5
TEXTS = [
    *CORPUS[:3],
    "",
    " ",
    "   leading and trailing   ",
    "It's 12345.678, isn't it? WE'LL see...",
    "def f(x):\r\n\treturn x**2  # é\n\n\n",
    "naïve Ünïcödé 日本語のテキスト Привет, мир! مرحبا 🦙👩‍👩‍👧",
    "<0x41> [PAD3] <b> ᄒ",
]
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def tokenizer_of(metadata):
    return Tokenizer(Vocabulary(Config(metadata, "model")).files(), "model")


@cache
def train_sentencepiece(size, prefix=True):
    """With Llama 2's settings."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=prefix,
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def sentencepiece_metadata(model, markers=()):
    tests = {TokenType.UNKNOWN: model.is_unknown, TokenType.CONTROL: model.is_control, TokenType.BYTE: model.is_byte}
    ids = range(model.vocab_size())
    types = [next((kind for kind, test in tests.items() if test(token)), TokenType.NORMAL) for token in ids]
    return _prefixed(
        model="llama",
        tokens=[*map(model.id_to_piece, ids), *markers],
        scores=[*map(model.get_score, ids), *[-1000.0] * len(markers)],
        token_type=[*map(int, types + [TokenType.CONTROL] * len(markers))],
        bos_token_id=model.bos_id(),
        eos_token_id=model.eos_id(),
        padding_token_id=None,
        add_bos_token=True,
    )


def train_gemma_4(markers):
    """A tokenizer with Gemma 4's steps, and its keys. The converter marks `<|tool_response>` as plain."""
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<|tool_response>", *markers]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=330, special_tokens=special + BYTE_TOKENS, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    saved = json.loads(tokenizer.to_str())
    saved["added_tokens"] = saved["added_tokens"][: len(special)]
    tokens = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get)
    types = dict.fromkeys(special, TokenType.CONTROL) | dict.fromkeys(BYTE_TOKENS, TokenType.BYTE)
    types["<|tool_response>"] = TokenType.USER_DEFINED
    return tokenizers.Tokenizer.from_str(json.dumps(saved)), _prefixed(
        model="gemma4",
        tokens=tokens,
        token_type=[int(types.get(text, TokenType.NORMAL)) for text in tokens],
        merges=[" ".join(pair) for pair in saved["model"]["merges"]],
        bos_token_id=2,
        eos_token_id=1,
        unknown_token_id=3,
        padding_token_id=0,
        add_space_prefix=False,
    )


def _prefixed(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
