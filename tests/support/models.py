"""Small GGUF files with random weights. The adapter and the projector fit the real test model."""

import subprocess

import gguf
import numpy

from demo import downloads

_WIDTH = 576  # of SmolLM2-135M


def write(writer, shapes):
    random = numpy.random.default_rng(1)
    for name, shape in shapes.items():
        writer.add_tensor(name, (random.standard_normal(shape) * 0.01).astype(numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def header_only(path, architecture="llama", tokens=("a", "b"), **options):
    """A whole GGUF file that no server could load."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_token_list(list(tokens))
    write(writer, {"one": (4, 32), "two": (2, 32)})
    return path


def lora(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    write(writer, {"blk.0.attn_q.weight.lora_a": (4, _WIDTH), "blk.0.attn_q.weight.lora_b": (_WIDTH, 4)})


def projector(path):
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_string("clip.projector_type", "gemma3")
    sizes = {"image_size": 64, "patch_size": 16, "embedding_length": 32, "feed_forward_length": 64}
    sizes |= {"projection_dim": _WIDTH, "block_count": 1, "attention.head_count": 1, "projector.scale_factor": 2}
    for key, value in (sizes | {"preproc_image_size": 64}).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)
    shapes = {"v.patch_embd.weight": (32, 3, 16, 16), "v.position_embd.weight": (16, 32)}
    shapes |= {f"v.blk.0.attn_{part}.weight": (32, 32) for part in ("q", "k", "v", "out")}
    shapes |= {f"v.blk.0.{norm}.{part}": (32,) for norm in ("ln1", "ln2") for part in ("weight", "bias")}
    shapes |= {"v.blk.0.ffn_up.weight": (64, 32), "v.blk.0.ffn_down.weight": (32, 64)}
    write(writer, shapes | {"mm.input_projection.weight": (32, _WIDTH), "mm.soft_emb_norm.weight": (32,)})


def make_companions():
    """Beside the real model, where the test hosts see them."""
    model = downloads.small_model()
    lora(model.with_name("lora.gguf"))
    projector(model.with_name("mmproj.gguf"))
    if not model.with_name("split-00002-of-00002.gguf").exists():
        split = downloads.conda_server(9222).with_name("llama-gguf-split")
        command = [split, "--split-max-tensors", "150", model, model.with_name("split")]
        subprocess.run(command, check=True, capture_output=True)
