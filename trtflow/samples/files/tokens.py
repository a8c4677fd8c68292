"""Texts as token ids, at lengths that an engine's profiles hold."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from trtflow.artifacts import Model, Profiles
from trtflow.samples.files.choosing import Item
from trtflow.system import extras
from trtflow.system.errors import TrtflowError, listed

_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_BLOCK = 1024


class Tokens:
    def __init__(self, model: Model, profiles: Profiles) -> None:
        extras.require("tokenizers", "reading texts")
        from tokenizers import Tokenizer

        assert model.processor is not None
        self._names = [tensor.name for tensor in model.inputs]
        if strange := [name for name in self._names if name not in (*_FIELDS, "position_ids")]:
            raise TrtflowError(
                f"data: a tokenizer gives {listed(_FIELDS)}, but the model takes {listed(strange)}."
                " Give arrays by name:  data=samples.npz"
            )
        first, limit = model.inputs[0], model.processor.does.max_length or 2**31
        fixed = first.shape[-1]
        spans = [(p[first.name].min[-1], p[first.name].max[-1]) for p in profiles]
        self._spans = spans or [(fixed, fixed) if fixed >= 0 else (1, limit)]
        self.most = min(limit, max(high for _, high in self._spans))
        self._tokenizer = Tokenizer.from_str(model.processor.tokenizer)
        self._prompt = model.processor.does.config.get("prompt", "")
        self._padding = self._tokenizer.padding or {}
        side = (self._tokenizer.truncation or {})["direction"]
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self.most, direction=side)

    def _encoded(self, items: Sequence[Item]) -> Iterator[list[tuple[Item, Any]]]:
        for start in range(0, len(items), _BLOCK):
            block = items[start : start + _BLOCK]
            contents = (cast("tuple[str, ...]", each.content) for each in block)
            texts = [each if len(each) == 2 else self._prompt + each[0] for each in contents]
            yield list(zip(block, self._tokenizer.encode_batch(texts), strict=True))

    def count_cut(self, items: Sequence[Item]) -> int:
        encoded = itertools.chain.from_iterable(self._encoded(items))
        return sum(bool(encoding.overflowing) for _, encoding in encoded)

    def _padded(self, length: int) -> int:
        """Each length is compiled, so under a mask they are rounded up to 8, 16, 24, 32, 48, 64…"""
        step = max(8, 2 ** (length.bit_length() - 2)) if "attention_mask" in self._names else 1
        rounded = length + -length % step
        return min(
            max(low, min(rounded, high, self.most)) for low, high in self._spans if length <= high
        )

    def batches(self, items: Sequence[Item]) -> Iterator[tuple[list[Item], dict[str, np.ndarray]]]:
        for block in self._encoded(items):
            by_length = defaultdict(list)
            for item, encoding in block:
                by_length[self._padded(len(encoding))].append((item, encoding))
            for length, group in sorted(by_length.items()):
                for _, encoding in group:
                    encoding.pad(
                        length, direction=self._padding["direction"], pad_id=self._padding["pad_id"]
                    )
                arrays = {
                    name: np.array([getattr(encoding, field) for _, encoding in group], np.int64)
                    for name, field in _FIELDS.items()
                }
                arrays["position_ids"] = np.maximum(arrays["attention_mask"].cumsum(1) - 1, 0)
                yield [item for item, _ in group], {name: arrays[name] for name in self._names}
