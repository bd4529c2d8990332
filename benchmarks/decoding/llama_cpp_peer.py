"""A Llama of transformers in llama.cpp, with its weights in bfloat16.

Build the peer for this CPU with `pip install --no-binary llama-cpp-python llama-cpp-python`.
"""

import ctypes
import tempfile

import numpy as np
import torch

_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}


def _write(model, path):
    import gguf

    config, file = model.config, gguf.GGUFWriter(path, "llama")
    depth = config.hidden_size // config.num_attention_heads
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    file.add_rope_dimension_count(depth)
    file.add_vocab_size(config.vocab_size)
    file.add_tokenizer_model("none")
    for name, weight in model.named_parameters():
        for old, new in _NAMES.items():
            name = name.replace(old, new)
        if "attn_q" in name or "attn_k" in name:  # It rotates neighbours, and not halves.
            weight = weight.unflatten(0, (-1, 2, depth // 2)).transpose(1, 2).flatten(0, 2)
        if weight.dim() == 1:
            file.add_tensor(name, weight.detach().float().numpy())
        else:
            data = weight.detach().contiguous().view(torch.uint8).numpy()
            file.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType.BF16)
    file.write_header_to_file(), file.write_kv_data_to_file(), file.write_tensors_to_file()
    file.close()


def generator(model):
    """Returns a function of a prompt and a number of tokens, which picks each greedily."""
    import llama_cpp as api

    quiet = generator.log = api.llama_log_callback(lambda *_: None)
    api.llama_log_set(quiet, None), api.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        _write(model, path := f"{folder}/model.gguf")
        loaded = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
    options = api.llama_context_default_params()
    options.n_ctx, options.n_threads = 4096, torch.get_num_threads()
    options.n_threads_batch = options.n_threads
    context = api.llama_init_from_model(loaded, options)

    def generate(prompt, count):
        api.llama_memory_clear(api.llama_get_memory(context), False)
        given, made = prompt, []
        for _ in range(count):
            tokens = (ctypes.c_int32 * len(given))(*given)
            assert api.llama_decode(context, api.llama_batch_get_one(tokens, len(given))) == 0
            logits = api.llama_get_logits_ith(context, -1)
            given = [int(np.ctypeslib.as_array(logits, (model.config.vocab_size,)).argmax())]
            made += given
        return made

    return generate
