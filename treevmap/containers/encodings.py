"""Hugging Face's `BatchEncoding`."""

from typing import Any

from transformers.tokenization_utils_base import BatchEncoding

from treevmap.containers.protocol import as_is, register


def _flatten(encoding: Any) -> tuple[dict[str, Any], Any]:
    # Drop the tokenizer's own encodings. With them, `word_ids()` and similar methods would answer
    # for row 0 in every example.
    return dict(encoding.data), (type(encoding), encoding.n_sequences)


register(
    BatchEncoding, _flatten, lambda data, meta: meta[0](data, n_sequences=meta[1]), share=as_is
)
