"""Quantises a model's token embeddings, and mean-pools them over sentences.

For each format it prints the table's size, and the cosine similarity of the pooled sentences to
those of the float table. Needs floatx[hub] and tokenizers; downloads 91 MB.
"""

import argparse
from collections.abc import Sequence

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import floatx as fx

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TENSOR = "embeddings.word_embeddings.weight"
FORMATS = ["rowwise8", "mxfp8", "q4_0", "rowwise4", "tcq3", "rowwise2", "tcq2"]

# Pairs on one subject, so that each sentence should find its neighbour.
SENTENCES = [
    "The ferry leaves the harbour at dawn and reaches the island by noon.",
    "A boat sails from the port to the islands every morning.",
    "Knead the dough, let it rise, and bake the loaf in a hot oven.",
    "Good bread needs flour, yeast and an hour of baking.",
    "The central bank raised interest rates to slow inflation.",
    "Rising prices have made bank loans and mortgages more expensive.",
    "Astronomers pointed the telescope at a distant galaxy.",
    "The observatory photographed stars and planets all night.",
    "The striker scored twice in the second half of the match.",
    "A late goal won the football game for the home team.",
    "The doctor prescribed antibiotics for the infection.",
    "Patients in the hospital were given medicine against the disease.",
]


def tokenize(sentences: Sequence[str]) -> tuple[np.ndarray, list[int]]:
    """The tokens of all sentences end to end, and how many each has."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokens = [tokenizer.encode(text, add_special_tokens=False).ids for text in sentences]
    return np.concatenate(tokens), [len(ids) for ids in tokens]


def normalized(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def nearest_others(unit_vectors: np.ndarray) -> np.ndarray:
    similarity = unit_vectors @ unit_vectors.T
    np.fill_diagonal(similarity, -np.inf)
    return similarity.argmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS)
    formats = parser.parse_args().formats

    table = fx.load(hf_hub_download(MODEL, "model.safetensors"))[TENSOR]
    tokens, lengths = tokenize(SENTENCES)
    exact = normalized(fx.embedding_bag(table, tokens, lengths=lengths, mode="mean"))
    print(f"{MODEL}: {len(table)} tokens x {table.shape[1]}, {table.nbytes / 1e6:.1f} MB")
    print(f"{len(SENTENCES)} sentences, {len(tokens)} tokens\n")

    print(f"{'format':<10}     MB  mean cosine  least cosine  same nearest sentence")
    for format in formats:
        q = fx.quantize(table, format)
        pooled = normalized(fx.embedding_bag(q, tokens, lengths=lengths, mode="mean"))
        cosines = (pooled * exact).sum(1)
        n_same = (nearest_others(pooled) == nearest_others(exact)).sum()
        print(
            f"{format:<10} {q.nbytes / 1e6:6.2f} {cosines.mean():12.5f} {cosines.min():13.5f}"
            f"  {n_same} of {len(SENTENCES)}"
        )


if __name__ == "__main__":
    main()
