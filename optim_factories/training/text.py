"""The job's text: reading it as people save it, and cutting it into batches."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from optim_factories.core.errors import refusal
from optim_factories.core.log import logger
from optim_factories.factories.files import decode

_VALIDATION_SHARE = 0.1
_VALIDATION_SEQUENCES = 64
_TOKENIZED_AT_ONCE = 1 << 20


def read_texts(data: str | None) -> list[str]:
    if data is None:
        from pydoc_data.topics import topics

        return [topics[name] for name in sorted(topics)]
    path = Path(data).expanduser()
    if not path.exists():
        raise refusal("data", data, "no such file or folder")
    files = [path]
    if path.is_dir():
        visible = (f for f in path.rglob("*") if not any(part.startswith(".") for part in f.relative_to(path).parts))
        files = sorted(file for file in visible if file.is_file())
    texts = {file: _read_text(file) for file in files}
    skipped = [str(file) for file, text in texts.items() if text is None]
    if len(skipped) == len(files):
        raise refusal("data", data, "it holds no plain text; give a text file, or a folder of them")
    if skipped:
        logger.warning("Skipping %d files that are not text, such as %s.", len(skipped), skipped[0])
    return [text for text in texts.values() if text]


def _read_text(file: Path) -> str | None:
    try:
        raw = file.read_bytes()
    except OSError as error:
        raise refusal("data", str(file), f"it cannot be read: {error.strerror}") from None
    with contextlib.suppress(UnicodeDecodeError):
        text = decode(raw)
        return None if "\0" in text else text
    if b"\0" in raw:
        return None
    # Western text has a few accented letters; in any other code page most letters would come out wrong.
    if sum(byte > 127 for byte in raw[:100_000]) < 0.15 * len(raw[:100_000]):
        with contextlib.suppress(UnicodeDecodeError):
            text = decode(raw.decode("cp1252").encode())
            logger.warning("%s is not UTF-8; reading it as Windows-1252.", file)
            return text
    raise refusal("data", str(file), "it is not UTF-8, and its encoding is unknown; save it as UTF-8")


def tokenize(texts: list[str], tokenizer: PreTrainedTokenizerBase | None) -> Tensor:
    """One stream of ids. With no tokenizer, the bytes."""
    if tokenizer is None:
        return torch.frombuffer(bytearray(("\n\n".join(texts) + "\n").encode()), dtype=torch.uint8)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    pieces = [torch.zeros(0, dtype=torch.int32)]
    for text in texts:
        for part in _parts(text):
            ids = tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"]
            pieces.append(torch.tensor(ids, dtype=torch.int32))
        pieces.append(torch.tensor(end, dtype=torch.int32))
    return torch.cat(pieces)


def _parts(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = text.find("\n", start + _TOKENIZED_AT_ONCE) + 1 or len(text)
        yield text[start:end]
        start = end


class Corpus:
    """A batch depends on the step alone, so resuming and the number of ranks do not change what is learned."""

    def __init__(self, tokens: Tensor, seq_length: int, data: str | None) -> None:
        self._window = seq_length + 1
        if len(tokens) < 2 * self._window:
            remedy = f"it has {len(tokens)} tokens and {2 * self._window} are needed; add text, or lower seq_length"
            raise refusal("data", data, remedy)
        held_out = max(self._window, int(_VALIDATION_SHARE * len(tokens)))
        self._train, self._validation = tokens[:-held_out], tokens[-held_out:]
        self.size = len(tokens)

    def batch(self, seed: int, size: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        starts = torch.randint(len(self._train) - self._window + 1, (size,), generator=generator)
        return self._train.unfold(0, self._window, 1)[starts].long()

    def validation(self) -> Tensor:
        windows = self._validation.unfold(0, self._window, self._window)
        return windows[:: max(1, len(windows) // _VALIDATION_SEQUENCES)][:_VALIDATION_SEQUENCES].long()
