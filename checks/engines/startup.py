"""Runs in the engines' Python: what does the real argument handling make of each serve command?

Usage: startup.py ENGINE CASES ANSWERS
"""

import json
import os
import sys
from pathlib import Path


class TextModel:
    """vLLM would import the real model to learn only this much about it."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


def vllm(args):
    from vllm._aiter_ops import rocm_aiter_ops
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models import registry
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    rocm_aiter_ops.refresh_env_variables()
    info = registry._ModelInfo.from_model_cls(TextModel)
    registry._LazyRegisteredModel.inspect_model_cls = lambda _: info
    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(args)
    config = EngineArgs.from_cli_args(parsed).create_engine_config(UsageContext.OPENAI_API_SERVER)
    compilation, query = config.compilation_config, config.uniform_decode_query_len
    requests = compilation.decode_cudagraph_capture_request_sizes or []
    return {
        "tp": config.parallel_config.tensor_parallel_size,
        "chunk": config.scheduler_config.max_num_batched_tokens,
        "graphs": [count * query for count in requests if compilation.cudagraph_capture_sizes],
        "fusion": bool(compilation.pass_config.fuse_allreduce_rms and compilation.mode == 3),
    }


def sglang(args):
    from sglang.srt.arg_groups.overrides import resolved_view
    from sglang.srt.server_args import prepare_server_args

    given = prepare_server_args(args)
    given.resolve_once()
    config = resolved_view(given)
    decode, query = config.cuda_graph_config.decode, config.speculative_num_draft_tokens or 1
    phases = (
        config.disable_aiter_allreduce_fusion_in_decode,
        config.disable_aiter_allreduce_fusion_in_prefill,
    )
    return {
        "tp": config.tp_size,
        "chunk": config.chunked_prefill_size,
        "graphs": [count * query for count in decode.bs if decode.backend != "disabled"],
        "fusion": config.enable_aiter_allreduce_fusion and not all(phases),
    }


def main(engine, cases, answers):
    found = []
    for case in json.loads(Path(cases).read_text()):
        os.environ.update(case["env"])
        found.append({"vllm": vllm, "sglang": sglang}[engine](case["args"]))
    Path(answers).write_text("".join(json.dumps(answer) + "\n" for answer in found))


if __name__ == "__main__":
    main(*sys.argv[1:])
