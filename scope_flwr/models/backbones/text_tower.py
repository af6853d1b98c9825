"""CLIP's and SigLIP's text tower, which turns sentences into the rows of a head."""

import functools
import json
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from timm.layers import get_act_layer
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

from scope_flwr.errors import ScopeError
from scope_flwr.models.backbones import State, transformers_format
from scope_flwr.models.backbones.checkpoints import read_weights
from scope_flwr.models.weight_files import WeightFiles

TOKEN_TABLE = "text_model.embeddings.token_embedding.weight"
_BATCH = 16


class TextTower:
    """The text half of a backbone. It reads nothing until asked, so a site never loads it."""

    def __init__(self, files: WeightFiles) -> None:
        self._files = files
        self._is_clip = transformers_format.kind_of(files.config) == "clip"
        self._known: dict[str, Tensor] = {}  # the runs of a study ask for the same sentences
        self._scale = 0.0

    def has_tokenizer(self) -> bool:
        """Whether a tokenizer.json lies beside the weights."""
        return self._files.beside("tokenizer.json") is not None

    def check(self) -> None:
        """Fetch and open every file that it needs, since the run itself cannot reach the hub."""
        self._tokenizer.get_vocab_size()
        if not self._is_clip:
            self._pad_token()

    def class_weights(self, sentences: Sequence[Sequence[str]]) -> np.ndarray:
        """Return classes × width, for features of length 1. Each class's sentences are averaged."""
        if new := sorted({one for part in sentences for one in part} - self._known.keys()):
            self._known |= zip(new, self._embed(new), strict=True)
        means = [torch.stack([self._known[one] for one in part]).mean(dim=0) for part in sentences]
        return (self._scale * F.normalize(torch.stack(means))).numpy()

    @torch.no_grad()
    def _embed(self, sentences: list[str]) -> Tensor:
        state = read_weights(self._files.weights)
        config = transformers_format.tower(self._files.config, "text")
        try:
            self._scale = float(state["logit_scale"].float().exp())
            tower = _Tower(state, config, self._is_clip)
        except (KeyError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:400]
            raise ScopeError(f"The text tower's weights do not fit its config: {cause}") from None
        tokens, lengths = self._tokens(sentences, len(tower.positions))
        if tokens.max() >= len(tower.table):
            raise ScopeError("The backbone's tokenizer.json has more tokens than its text tower.")
        embedded = torch.cat(list(map(tower, tokens.split(_BATCH), lengths.split(_BATCH))))
        if not embedded.isfinite().all():
            raise ScopeError("The text tower's weights hold NaN or infinity.")
        return F.normalize(embedded)

    def _tokens(self, sentences: list[str], room: int) -> tuple[Tensor, Tensor]:
        # All were trained on lower case, which SigLIP 2's tokenizer.json does not see to.
        rows = [self._tokenizer.encode(sentence.lower()).ids for sentence in sentences]
        for sentence, row in zip(sentences, rows, strict=True):
            if len(row) > room:
                raise ScopeError(
                    f"'{sentence}' has {len(row)} tokens, and the text tower takes {room}. "
                    "Give a shorter one in class_descriptions."
                )
        lengths = [len(row) for row in rows]
        # CLIP never looks ahead. SigLIP reads its last position, so its padding must be exact.
        length, pad = (max(lengths), 0) if self._is_clip else (room, self._pad_token())
        padded = [row + [pad] * (length - len(row)) for row in rows]
        return torch.tensor(padded), torch.tensor(lengths)

    def _pad_token(self) -> int:
        file = self._files.beside("tokenizer_config.json")
        token = json.loads(file.read_bytes()).get("pad_token") if file else None
        token = token.get("content") if isinstance(token, dict) else token
        if token is None or (number := self._tokenizer.token_to_id(token)) is None:
            raise ScopeError("The backbone needs a tokenizer_config.json that names its pad_token.")
        return int(number)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        if not find_spec("tokenizers"):
            raise ScopeError(
                "A head from the class names needs the package tokenizers. Install it with "
                '`pip install "tokenizers>=0.20"`, which is the extra scope-flwr[text]. '
                "With text_prior=false the closed-form head does without."
            )
        from tokenizers import Tokenizer

        if (file := self._files.beside("tokenizer.json")) is None:
            raise ScopeError("The backbone's text tower needs a tokenizer.json beside its weights.")
        try:
            tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:  # it raises no narrower kind
            raise ScopeError(f"{file} is not a readable tokenizer: {error}") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer


class _Tower(nn.Module):
    """Transformers' text model, built from timm's blocks."""

    def __init__(self, state: State, config: dict[str, Any], is_clip: bool) -> None:
        super().__init__()
        self.is_clip, self.table = is_clip, state[TOKEN_TABLE]
        tensors = {
            name.removeprefix("text_model."): tensor.float()
            for name, tensor in state.items()
            if name.startswith("text_model.") and name != TOKEN_TABLE
        }
        self.positions = tensors.pop("embeddings.position_embedding.weight")
        self.weight = state["text_projection.weight"].float() if is_clip else tensors["head.weight"]
        self.bias = None if is_clip else tensors["head.bias"]
        arguments, width = transformers_format.block_arguments(config), config["hidden_size"]
        arguments["act_layer"] = get_act_layer(arguments["act_layer"])
        with torch.device("meta"):
            depth = range(config["num_hidden_layers"])
            self.blocks = nn.ModuleList(Block(width, **arguments) for _ in depth)
            self.final_layer_norm = arguments["norm_layer"](width)
        self.load_state_dict(transformers_format.to_timm_names(tensors), assign=True)

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        count = tokens.shape[1]
        hidden = self.table[tokens].float() + self.positions[:count]
        mask = torch.full((count, count), -torch.inf).triu(1) if self.is_clip else None
        for block in self.blocks:
            hidden = block(hidden, attn_mask=mask)
        last = hidden[torch.arange(len(tokens)), lengths - 1] if self.is_clip else hidden[:, -1]
        return F.linear(self.final_layer_norm(last), self.weight, self.bias)
