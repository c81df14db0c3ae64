"""The bytes that each token stands for. A tokenizer decodes only to text, and a token may hold part of a character."""

import functools
import re

from ...models.hf.tokenizer import Tokenizer

# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = {256 + place: byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    """For byte-level and SentencePiece tokenizers.

    Attributes:
      added: The id of each added token, special or not, by its text.
      special: The ids that `skip_special_tokens` leaves out.
      opening: What the tokenizer puts before a text's first word, and takes away again when it decodes.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.compiled.added_tokens
        self.added = tokenizer.added
        self.special = frozenset(index for index, token in added.items() if token.special)
        decoder = tokenizer.definition.decoder
        self._byte_level = decoder is not None and b'"ByteLevel"' in decoder.__getstate__()
        word = tokenizer.encode(" a", add_special_tokens=False)
        self.bytes_of = functools.cache(self._spell)
        spelt = b"".join(map(self.bytes_of, word)).decode(errors="replace")
        self.opening = " " if spelt == f" {tokenizer.decode(word)}" else ""

    def _spell(self, token: int) -> bytes:
        """Nothing for an id that the tokenizer lacks."""
        name = self.tokenizer.compiled.id_to_token(token) or ""
        if name in self.added:
            return name.encode()
        if self._byte_level:
            return name.translate(_UNPRINTABLE).encode("latin-1", errors="replace")
        if byte := _FALLBACK_BYTE.fullmatch(name):
            return bytes.fromhex(byte[1])
        return name.replace("\u2581", " ").encode()
