"""lm-eval against a running server, with a score for each question."""

import json
from collections import defaultdict
from collections.abc import Sequence

from commtune.errors import RunError
from commtune.files import parse_json
from commtune.node.launch import SCRATCH, Command, Output
from commtune.programs.server import Endpoint, failure_of

PROGRAM = "lm_eval"
METRIC = "exact_match"
# It includes the wait in the server's queue, which is long at the concurrency we ask for.
REQUEST_TIMEOUT_S = 3600

# By answer filter (GSM8K has a strict and a flexible one), then by question: was it right?
Answers = dict[str, dict[str, bool]]


def command(
    endpoint: Endpoint, model: str, task: str, concurrency: int, more: Sequence[str] = ()
) -> Command:
    model_args = {
        "model": model,
        "base_url": f"{endpoint.url}/v1/completions",
        "num_concurrent": concurrency,
        "timeout": REQUEST_TIMEOUT_S,
        "tokenizer_backend": "none",  # prompts go as text, so no model files are needed here
        "tokenized_requests": False,
    }
    argv = (
        *(PROGRAM, "--model", "local-completions", "--model_args", json.dumps(model_args)),
        *("--tasks", task, "--log_samples", "--output_path", f"{SCRATCH}/results.json", *more),
    )
    return Command(argv, endpoint.client_env, collect=("samples_*.jsonl",))


def read(output: Output) -> Answers:
    if output.exit_code or not output.files:
        raise RunError(f"lm-eval failed: {failure_of(output)}")
    answers: Answers = defaultdict(dict)
    for name, text in output.files.items():
        # Not splitlines: answers are written unescaped, and may hold U+2028.
        for line in filter(None, text.split("\n")):
            sample = parse_json(line, name)
            if sample.get(METRIC) not in (0, 1):
                raise RunError(f"the lm-eval task must score each question 0 or 1 by {METRIC}")
            # The hash of the prompt keeps two runs from being paired unless they asked the same.
            question = f"{sample['doc_id']}:{sample['prompt_hash'][:8]}"
            answers[sample["filter"]][question] = bool(sample[METRIC])
    return dict(answers)
