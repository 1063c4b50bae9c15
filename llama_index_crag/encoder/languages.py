"""Whether a model's vocabulary was made for more than English."""

import re
from collections.abc import Mapping
from typing import Any

from llama_index_crag.encoder.tokens import Tokenizer

_OTHER_SCRIPT = re.compile("[\u0370-\u1dff\u3040-\ud7af]")
_OTHER_SHARE = 0.2
# A vocabulary learnt from a language holds its commonest words whole.
_COMMON_WORDS = (
    "nicht werden zwischen wurde jedoch",
    "beaucoup depuis toujours leurs aussi",
    "cuando porque tiene puede desde",
    "quando depois foram pelos ainda",
    "questo anche della essere degli",
    "worden heeft zijn niet tussen",
    "przez oraz jego tylko jednak",
    "olarak daha sonra kadar olan",
    "dengan untuk adalah tidak dalam",
    "eller efter inte skulle mycket",
    "mutta ovat kanssa vuonna mukaan",
    "только также после которые когда",
)


def is_multilingual(description: Mapping[str, Any], tokenizer: Tokenizer) -> bool:
    """True also for a model of one language other than English. `description` is the content of tokenizer.json."""
    vocabulary = [entry if isinstance(entry, str) else entry[0] for entry in description["model"]["vocab"]]
    if sum(bool(_OTHER_SCRIPT.search(token)) for token in vocabulary) > _OTHER_SHARE * len(vocabulary):
        return True
    for words in _COMMON_WORDS:
        ids = tokenizer.encode(f" {words}").ids
        if len(ids) == len(set(ids)) == len(words.split()):  # Unknown words share one id.
            return True
    return False
