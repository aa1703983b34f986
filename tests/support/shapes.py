"""GGUF files of each kind of cache. Their weights are a hole in the file, so an 8B model takes no disk."""

import math
import os

import gguf
import numpy

from llamad.llamacpp.gguf import read_header
from llamad.llamacpp.shape import shape_of

F32, Q8_0 = gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.Q8_0


def _write(path, architecture, keys, block, *, layers, width, vocabulary=288, tied=False, trained=32768):
    """`block` gives the tensors of one layer, with their dimensions in ggml's order."""
    writer = gguf.GGUFWriter(path, architecture)
    keys = {"block_count": layers, "embedding_length": width, "context_length": trained} | keys
    for key, value in (keys | {"attention.layer_norm_rms_epsilon": 1e-5}).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{architecture}.{key}", value)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    for number, part in enumerate(("pre", "suf", "mid"), 285):  # so that it can serve /infill
        writer.add_uint32(f"tokenizer.ggml.fim_{part}_token_id", number)
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * (vocabulary - len(tokens)))
    writer.add_token_list(tokens + [f"word{number}" for number in range(vocabulary - len(tokens))])
    tensors = {"token_embd.weight": (width, vocabulary), "output_norm.weight": (width,)}
    tensors |= {} if tied else {"output.weight": (width, vocabulary)}
    for layer in range(layers):
        for name, size in block(layer).items():
            tensors[f"blk.{layer}.{name.rstrip('.') if '.' in name else f'{name}.weight'}"] = size
    total = 0
    for name, size in tensors.items():
        kind = Q8_0 if len(size) > 1 and size[0] % 32 == 0 and "inp" not in name else F32
        numbers, length = gguf.GGML_QUANT_SIZES[kind]
        length *= math.prod(size) // numbers
        writer.add_tensor_info(name, size[::-1], "float32", length, raw_dtype=kind)
        total += -(-length // 32) * 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, -(-os.path.getsize(path) // 32) * 32 + total)
    return path


def _attention(width, heads, kv_heads, head, gate=1):
    return {
        "attn_norm": (width,),
        "attn_q": (width, heads * head * gate),
        "attn_k": (width, kv_heads * head),
        "attn_v": (width, kv_heads * head),
        "attn_output": (heads * head, width),
    }


def _feed_forward(width, size):
    return {"ffn_gate": (width, size), "ffn_up": (width, size), "ffn_down": (size, width)}


def _heads(heads, kv_heads, head, feed_forward):
    keys = {"head_count": heads, "head_count_kv": kv_heads, "key_length": head, "value_length": head}
    return {f"attention.{key}": value for key, value in keys.items()} | {"feed_forward_length": feed_forward}


_NORMS = {"attn_q_norm": (64,), "attn_k_norm": (64,)}


def dense(path, layers=6, width=256, feed_forward=512, heads=4, kv_heads=2, **options):
    keys = {"attention.head_count": heads, "attention.head_count_kv": kv_heads, "feed_forward_length": feed_forward}
    block = _attention(width, heads, kv_heads, width // heads) | _feed_forward(width, feed_forward)
    return _write(path, "llama", keys, lambda _: block | {"ffn_norm": (width,)}, layers=layers, width=width, **options)


def eight_billion(path):
    """The shape that was measured on an H100."""
    return dense(path, 32, 4096, 14336, 32, 8, vocabulary=49152, trained=131072)


def sliding_window(path, layers=13):
    block = _attention(256, 4, 2, 64) | _feed_forward(256, 512) | _NORMS
    block |= dict.fromkeys(["ffn_norm", "post_attention_norm", "post_ffw_norm"], (256,))
    keys = _heads(4, 2, 64, 512) | {"attention.sliding_window": 300}
    return _write(path, "gemma3", keys, lambda _: block, layers=layers, width=256, tied=True)


def latent(path):
    keys = _heads(4, 1, 0, 512) | {"leading_dense_block_count": 4, "rope.dimension_count": 64, "vocab_size": 288}
    keys |= {"expert_feed_forward_length": 64, "expert_shared_count": 1, "expert_count": 4, "expert_used_count": 2}
    keys |= {"expert_weights_scale": 1.0}
    ranks = {"q_lora_rank": 96, "kv_lora_rank": 512, "key_length": 576, "value_length": 512}
    keys |= {f"attention.{k}": v for k, v in (ranks | {"key_length_mla": 192, "value_length_mla": 128}).items()}
    block = {"attn_norm": (256,), "ffn_norm": (256,), "attn_q_a_norm": (96,), "attn_kv_a_norm": (512,)}
    block |= {"attn_q_a": (256, 96), "attn_q_b": (96, 4 * 192), "attn_kv_a_mqa": (256, 576)}
    block |= {"attn_k_b": (128, 512, 4), "attn_v_b": (512, 128, 4), "attn_output": (4 * 128, 256)}
    return _write(path, "deepseek2", keys, lambda _: block | _feed_forward(256, 512), layers=4, width=256)


def hybrid(path, layers=8):
    keys = _heads(4, 2, 64, 512) | {"rope.dimension_sections": [11, 11, 10, 0], "rope.dimension_count": 64}
    sizes = {"conv_kernel": 4, "inner_size": 512, "state_size": 128, "time_step_rank": 4, "group_count": 2}
    keys |= {f"ssm.{key}": value for key, value in sizes.items()} | {"full_attention_interval": 4}
    shared = {"attn_norm": (256,), "post_attention_norm": (256,)} | _feed_forward(256, 512)
    linear = {"attn_qkv": (256, 1024), "attn_gate": (256, 512), "ssm_conv1d": (4, 1024), "ssm_dt.bias": (4,)}
    linear |= {"ssm_a.": (4,), "ssm_beta": (256, 4), "ssm_alpha": (256, 4), "ssm_norm": (128,), "ssm_out": (512, 256)}
    full = _attention(256, 4, 2, 64, gate=2) | _NORMS
    return _write(path, "qwen35", keys, lambda n: shared | (full if n % 4 == 3 else linear), layers=layers, width=256)


def experts(path, layers=6, width=256, count=8, size=256, drafting=0):
    keys = _heads(4, 2, 64, 512) | {"expert_count": count, "expert_used_count": 2, "expert_feed_forward_length": size}
    block = _attention(width, 4, 2, 64) | _NORMS | {"ffn_norm": (width,), "ffn_gate_inp": (width, count)}
    block |= {f"{name}_exps": (*shape, count) for name, shape in _feed_forward(width, size).items()}
    if not drafting:
        return _write(path, "qwen3moe", keys, lambda _: block, layers=layers, width=width)
    # The last layers predict further tokens, and are not loaded.
    keys |= {"nextn_predict_layers": drafting, "expert_shared_count": 0, "expert_weights_scale": 1.0}
    keys |= {"leading_dense_block_count": 0}
    block |= {"post_attention_norm": block.pop("ffn_norm"), "exp_probs_b.bias": (count,)}
    more = {"nextn.eh_proj.weight": (2 * width, width), "nextn.enorm.weight": (width,), "nextn.hnorm.weight": (width,)}
    return _write(
        path, "glm4moe", keys, lambda n: block | (more if n >= layers - drafting else {}), layers=layers, width=width
    )


def unfollowed(path):
    """An architecture whose window llamad does not know of."""
    block = _attention(256, 4, 2, 64) | _feed_forward(256, 512) | _NORMS
    block = {name: size for name, size in block.items() if name != "attn_norm"}
    block |= dict.fromkeys(["post_attention_norm", "post_ffw_norm"], (256,))
    return _write(path, "exaone4", _heads(4, 2, 64, 512), lambda _: block, layers=64, width=256)


def with_weights(path):
    """Fills the hole with small random numbers, so that what the model says depends on all of its context."""
    chance = numpy.random.default_rng(1)
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        values = chance.normal("norm" in tensor.name, 0.08, tensor.shape[::-1].astype(int)).astype(numpy.float32)
        tensor.data[...] = gguf.quantize(-abs(values) if "ssm_a" in tensor.name else values, tensor.tensor_type)
    return path


def shape(path):
    return shape_of((read_header(str(path)),))
