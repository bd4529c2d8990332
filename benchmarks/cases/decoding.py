"""Uses of `generate`. Each seed gives a prompt of another length."""

from collections.abc import Callable
from typing import NamedTuple

import torch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prompt(batch, length, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(100, 20000, (batch, length + 3 * seed), generator=generator)


def _texts(batch=1, length=24, **options):
    def request(seed):
        ids = prompt(batch, length, seed)
        mask = torch.ones_like(ids)
        return ids, {"attention_mask": mask, "do_sample": False, "pad_token_id": 0, **options}

    return request


def _speech(seed):
    features = 0.3 * torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(seed))
    return features, {"language": "en", "force_unique_generate_call": True}


class Case(NamedTuple):
    kind: str  # Of transformers' classes `AutoModelFor...`.
    name: str
    request: Callable[[int], tuple]
    tokens: int = 48
    dtype: torch.dtype | str = "auto"

    def model(self):
        import transformers

        kind = getattr(transformers, f"AutoModelFor{self.kind}")
        return kind.from_pretrained(self.name, dtype=self.dtype).eval()

    def run(self, model, seed, **changes):
        given, options = self.request(seed)
        lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), self.tokens)
        return model.generate(given, **lengths | options | changes)


CASES = {
    "chat_as_loaded": Case("CausalLM", SMOL, _texts()),  # In bfloat16.
    "chat_in_float32": Case("CausalLM", SMOL, _texts(), dtype=torch.float32),
    "chat_about_a_long_text": Case("CausalLM", SMOL, _texts(length=384), 16),
    "completions_in_a_batch": Case("CausalLM", "distilbert/distilgpt2", _texts(batch=8)),
    "instructions_with_beams": Case("Seq2SeqLM", "google/flan-t5-small", _texts(num_beams=4)),
    "transcription": Case("SpeechSeq2Seq", "openai/whisper-tiny", _speech),
}

_LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
# These did not influence the design.
HELD_OUT = {
    "larger_chat": Case("CausalLM", _LARGER, _texts(length=40), 64),
    "larger_summary": Case("CausalLM", _LARGER, _texts(length=300), 32),
}

_WINDOW = {"sliding_window": 16}
_EXPERTS = {"num_experts_per_tok": 2}
# By transformers' names for them, with what each needs beyond its sizes.
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "gemma": {},
    "gemma2": _WINDOW,
    "gemma3_text": _WINDOW | {"sliding_window_pattern": 2},
    "mistral": _WINDOW,
    "phi": {},
    "phi3": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 512},
    "olmo2": {},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": _EXPERTS | {"num_experts": 8, "moe_intermediate_size": 64},
}


def family(name, width, layers, **changes):
    """A model with random weights, whose four heads share two of keys and values if it can."""
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "head_dim": width // 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": layers}
    tokens = {"vocab_size": 4 * width, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(name, **sizes | tokens | FAMILIES[name] | changes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()
