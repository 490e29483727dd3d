"""Finds the nearest words among a model's token embeddings, which stay quantised.

It prints each word's neighbours, and the share of the float table's ten nearest that each format
finds. Needs floatx[hub] and tokenizers; downloads 91 MB.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import floatx as fx

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ["harbour", "bread", "telescope", "doctor"]


def main() -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    table = fx.load(hf_hub_download(MODEL, "model.safetensors"))[
        "embeddings.word_embeddings.weight"
    ]
    vectors = table / np.linalg.norm(table, axis=1, keepdims=True)  # so products are cosines

    index = fx.quantize(vectors, "q4_0")
    queries = vectors[[tokenizer.token_to_id(word) for word in WORDS]]
    _, nearest = fx.topk(queries, index, 5, activations="int8")
    for word, rows in zip(WORDS, nearest, strict=True):
        print(f"{word}: {', '.join(map(tokenizer.id_to_token, rows[1:]))}")

    queries = vectors[2000::100]
    exact = np.argpartition(queries @ vectors.T, -10)[:, -10:]
    for format in ("q8_0", "q4_0"):
        index = fx.quantize(vectors, format)
        _, found = fx.topk(queries, index, 10, activations="int8")
        recall = (found[:, :, None] == exact[:, None, :]).any(axis=1).mean()
        print(f"{format}: {index.nbytes / vectors.nbytes:.0%} of the size, recall {recall:.3f}")


if __name__ == "__main__":
    main()
