"""Write distilgpt2 as a GGUF file for llama.cpp, with its tokenizer beside it: make_model.py DIR"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

FILES = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]


def main(folder: Path) -> None:
    snapshot_download("distilbert/distilgpt2", allow_patterns=FILES, local_dir=folder)
    config = json.loads((folder / "config.json").read_text())
    vocabulary = json.loads((folder / "vocab.json").read_text())
    writer = gguf.GGUFWriter(folder / "draft.gguf", "gpt2")
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_ctx"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges((folder / "merges.txt").read_text().splitlines()[1:])
    writer.add_eos_token_id(config["eos_token_id"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    q8 = gguf.GGMLQuantizationType.Q8_0
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith((".attn.bias", ".attn.masked_bias")):  # the causal mask
            continue
        if tensor.ndim == 2 and ".h." in name:  # GPT-2 stores its linear layers transposed
            tensor = np.ascontiguousarray(tensor.T)
        target = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if tensor.ndim == 2 and "wpe" not in name:
            writer.add_tensor(target, gguf.quantize(tensor, q8), raw_dtype=q8)
        else:
            writer.add_tensor(target, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (folder / "draft.gguf").replace(folder / "model.gguf")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
