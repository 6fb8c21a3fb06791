"""The job's language model, as a LightningModule."""

import zlib
from typing import Any

import lightning.pytorch as pl
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from optim_factories.compat.transformers import dtype_argument
from optim_factories.core.errors import refusal
from optim_factories.core.log import log_resume_changes
from optim_factories.preflight.job import Job
from optim_factories.preflight.models import from_hub
from optim_factories.runtime.checkpoint import START_AFRESH
from optim_factories.training.text import Corpus, read_texts, tokenize


def _load(job: Job) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | None]:
    if job.model is None:
        sizes = {"vocab_size": 256, "n_positions": job.seq_length, "n_embd": 128, "n_layer": 2, "n_head": 4}
        no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = transformers.GPT2Config(
            **sizes, **no_dropout, activation_function="gelu", bos_token_id=None, eos_token_id=None
        )
        return transformers.GPT2LMHeadModel(config), None
    network = from_hub(transformers.AutoModelForCausalLM, job.model, **dtype_argument(torch.float32))
    longest = getattr(network.config, "max_position_embeddings", job.seq_length)
    if job.seq_length > longest:
        raise refusal("seq_length", job.seq_length, f"{job.model} takes at most {longest} tokens")
    is_byte_level = network.config.vocab_size == 256  # this job's own saved model
    return network.train(), None if is_byte_level else from_hub(transformers.AutoTokenizer, job.model)


class LanguageModel(pl.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        texts = read_texts(job.data)
        torch.manual_seed(job.seed)
        self.job, self.global_batch_size, self.seq_length = job, job.batch_size, job.seq_length
        self.network, self.tokenizer = _load(job)
        self.corpus = Corpus(tokenize(texts, self.tokenizer), job.seq_length, job.data)

    def _loss(self, tokens: Tensor) -> Tensor:
        tokens = tokens.to(self.device)
        logits = self.network(input_ids=tokens[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())

    def training_step(self, batch: object, batch_idx: int) -> Tensor:
        step, rank = self.global_step, self.global_rank
        # Hashed, because torch keeps only 32 bits of a seed. Seeding dropout by step makes a resume exact.
        tokens = self.corpus.batch(zlib.crc32(f"{self.job.seed} {step}".encode()), self.job.batch_size)
        torch.manual_seed(zlib.crc32(f"{self.job.seed} {step} {rank}".encode()))
        return self._loss(tokens.chunk(self.trainer.world_size)[rank])

    @torch.no_grad()
    def validation_loss(self) -> float:
        sequences = self.corpus.validation()
        self.network.eval()
        with self.trainer.precision_plugin.forward_context():
            batches = sequences.split(self.job.batch_size // self.trainer.world_size)
            total = sum(self._loss(batch).item() * len(batch) for batch in batches)
        self.network.train()
        return total / len(sequences)

    def _facts(self) -> dict[str, Any]:
        names = ("model", "data", "batch_size", "seq_length", "precision", "seed")
        return {name: getattr(self.job, name) for name in names} | {"tokens": self.corpus.size}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["job"] = self._facts()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("job", {})
        shapes, saved_shapes = (
            {k: v.shape for k, v in s.items()} for s in (self.state_dict(), checkpoint["state_dict"])
        )
        if shapes != saved_shapes:
            held = f"model={saved.get('model')!r} with seq_length={saved.get('seq_length')}"
            raise refusal("model", self.job.model, f"the checkpoint holds {held}; {START_AFRESH}")
        log_resume_changes((saved, self._facts()))
