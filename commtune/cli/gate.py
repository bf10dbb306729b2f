"""`commtune gate`."""

import sys
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from commtune.cli.options import TimeLimit

if TYPE_CHECKING:
    from commtune.gate.plan import Plan
    from commtune.gate.run import Outcome
    from commtune.results.journal import Record
    from commtune.search.estimate import Interval


class Client(str, Enum):
    vllm = "vllm"
    sglang = "sglang"


def _option(metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **more)


def command(
    run: Annotated[Path, typer.Argument(help="A sweep's output directory.")],
    bundle: Annotated[str, _option("ID", "The bundle to prove.")],
    serve: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- COMMAND...]", help="Starts the server. [the run's recipe]"),
    ] = None,
    recipe: Annotated[Path | None, _option("FILE", "The serve command and its variables.")] = None,
    at: Annotated[
        list[str] | None,
        _option("C:IN:OUT", "An operating point: concurrency and tokens in and out. Repeatable."),
    ] = None,
    waves: Annotated[int, _option("N", "Requests per unit of concurrency.", min=1, max=1000)] = 4,
    repeats: Annotated[int, _option("N", "Most timed starts of each arm.", max=100)] = 6,
    min_gain: Annotated[float, _option("X", "The least change that counts.")] = 0.02,
    margin: Annotated[float, _option("X", "The score that a lossy bundle may lose.")] = 0.02,
    task: Annotated[str, _option("NAME", "The lm-eval task.")] = "gsm8k",
    client: Annotated[Client | None, typer.Option(help="Whose benchmark. [the engine's]")] = None,
    tokenizer: Annotated[str | None, _option("PATH", "For the client. [the model's]")] = None,
    bench_args: Annotated[str, _option("TEXT", "More arguments for the client.")] = "",
    lm_eval_args: Annotated[str, _option("TEXT", "More arguments for lm-eval.")] = "",
    port: Annotated[int | None, _option("N", "Where it listens. [from the command]")] = None,
    prefix: Annotated[
        str | None, _option("TEXT", "Such as 'docker exec NAME'. [the run's]")
    ] = None,
    python: Annotated[str | None, _option("PATH", "The server's Python. [the run's]")] = None,
    lock: Annotated[str | None, _option("PATH", "The node's lock. [the run's]")] = None,
    timeout: Annotated[str, _option("TIME", "For a server to start; 4x for a client.")] = "30m",
    time_limit: TimeLimit = None,
    seed: Annotated[int, _option("N", "Of the prompts and the order.", min=0, max=2**30)] = 0,
    fresh: Annotated[bool, typer.Option("--fresh", help="Set earlier starts aside.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan only.")] = False,
) -> None:
    """Prove a bundle in real serving. The same command resumes. Exits with 0 only for a pass."""
    from commtune.gate.plan import Choices, make_plan
    from commtune.gate.run import folder_of, run_gate
    from commtune.units import parse_duration

    choices = Choices(
        serve=serve or (),
        recipe=recipe,
        at=at or (),
        waves=waves,
        repeats=repeats,
        min_gain=min_gain,
        margin=margin,
        task=task,
        client=client.value if client else None,
        tokenizer=tokenizer,
        bench_args=bench_args,
        lm_eval_args=lm_eval_args,
        port=port,
        prefix=prefix,
        python=python,
        lock=lock,
        timeout_s=parse_duration(timeout),
        seed=seed,
    )
    limit = parse_duration(time_limit) if time_limit else None
    plan = make_plan(run, bundle, choices)
    if dry_run:
        _print_plan(plan)
        return
    print(f"Starting servers. Their logs go to {folder_of(plan)}", file=sys.stderr)
    outcome = run_gate(plan, limit, fresh, _print_start)
    _print_outcome(plan, outcome)
    raise typer.Exit(int(outcome.gate.verdict != "pass"))


def _print_plan(plan: "Plan") -> None:
    import shlex

    from commtune.gate.run import first_visits
    from commtune.gate.speed import LOOKS
    from commtune.results.launches import command_line

    model = "MODEL"  # the server names it
    commands = {
        "Without the bundle": plan.serve.command(None),
        "With the bundle": plan.serve.command(plan.bundle),
        **{f"At {name}": plan.bench_command(name, model) for name in plan.points},
    }
    if plan.bundle.numerics:
        commands["Accuracy"] = plan.lm_eval_command(model)
    for title, step in commands.items():
        print(f"{title}:\n    {command_line(plan.serve.hidden(step))}")
    if plan.access.prefix:
        print(f"All through:\n    {plan.serve.hide(shlex.join(plan.access.prefix))}")
    first = len(first_visits(plan))
    least, most = (first + 2 * repeats for repeats in (LOOKS[0], plan.choices.repeats))
    print(f"\nA pass takes {least} to {most} starts of the server, at {plan.endpoint.url}.")


def _print_start(record: "Record") -> None:
    from commtune.units import format_duration

    trouble = "" if record.ok else f"  {record.reason}"
    took = format_duration(record.seconds)
    print(f"start {record.launch}  {record.key}  {took}{trouble}", file=sys.stderr)


def _print_outcome(plan: "Plan", outcome: "Outcome") -> None:
    from commtune.cli.output import print_table
    from commtune.gate.speed import change_text

    def figure(metric: str, time: float, interval: "Interval | None") -> str:
        value, *ends = (1 / t if metric == "throughput" else t for t in (time, *(interval or ())))
        return f"{value:.1f}" + (" ({:.1f} to {:.1f})".format(*sorted(ends)) if ends else "")

    if outcome.speed:
        rows = [
            [
                point,
                f"{metric}, {'tokens/s' if metric == 'throughput' else 'ms'}",
                figure(metric, effect.base, effect.base_interval),
                figure(metric, effect.time, effect.time_interval),
                change_text(metric, effect),
                outcome.speed.label((point, metric)),
            ]
            for (point, metric), effect in outcome.speed.effects.items()
        ]
        title = f"Speed over {outcome.speed.starts} starts, with 95% intervals"
        print_table(title, ["At", "Metric", "Without", "With", "Change", ""], rows)
    if outcome.scores:
        rows = [
            [
                *(score.filter, str(score.questions), f"{score.base:.1%}"),
                *(f"{score.base + score.change:.1%}", str(score.lost), str(score.won)),
            ]
            for score in outcome.scores
        ]
        columns = ["Filter", "Questions", "Without", "With", "Lost", "Won"]
        print_table(f"Accuracy on {plan.choices.task}", columns, rows)
    gate = outcome.gate
    if gate.live:
        print(f"Live: {gate.live}.")
    print(f"{plan.bundle.id}: {gate.verdict.upper()}: {gate.reason}.")
    if outcome.reused:
        print("This rests on earlier starts alone; --fresh measures again.")
    if not outcome.recorded:
        print(f"Its earlier verdict stands: it {plan.bundle.standing}.")
