"""What 4-bit weights gain and cost: the tables in docs/quantisation.md. Linux only.

    python benchmarks/quantization.py speed MODEL QUANTISED... --gguf Q4_0.gguf --llama-server PATH
    python benchmarks/quantization.py perplexity MODEL QUANTISED...

quantize.py makes a quantised model, and llama.cpp's llama-quantize makes its Q4_0 form.
"""

import argparse
import asyncio
import statistics
import sys
from contextlib import ExitStack

from approximations import perplexity
from compare import CORES, ROUNDS, start
from race import WORKLOADS, measure

from shoal import Engine

FIRST_PORT = 18000


def compare_speed(args: argparse.Namespace) -> None:
    """Start a server for each model, and let them take turns. Prints each one's median, least and most tokens/s."""
    commands = {model: [sys.executable, "-m", "shoal", "serve", model, "--grpc-port=0"] for model in args.models}
    if args.gguf:
        commands[f"llama.cpp, {args.gguf}"] = [
            args.llama_server,
            "-m",
            args.gguf,
            "-t",
            CORES,
            *args.llama_flags.split(),
        ]
    ports = {name: port for port, name in enumerate(commands, FIRST_PORT)}
    with ExitStack() as servers:
        for name, command in commands.items():
            start(servers, ports[name], *command)
        for workload in args.workloads:
            rates: dict[str, list[float]] = {name: [] for name in ports}
            for round_ in range(args.rounds):
                for name, port in ports.items():
                    rates[name].append(asyncio.run(measure(port, workload, f"{workload} {round_}")))
            for name, each in rates.items():
                median, baseline = statistics.median(each), statistics.median(rates[args.models[0]])
                spread = f"{min(each):.1f} to {max(each):.1f}"
                print(f"{workload}, {name}: {median:.1f} tokens/s ({spread}), {median / baseline:.2f}x", flush=True)


def compare_perplexity(args: argparse.Namespace) -> None:
    baseline = 0.0
    for model in args.models:
        with Engine(model) as engine:
            found = perplexity(engine, args.passages, args.passage_tokens)
        baseline = baseline or found
        print(f"{model}: perplexity {found:.3f} ({found / baseline - 1:+.2%})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    speed, quality = commands.add_parser("speed"), commands.add_parser("perplexity")
    for command, run in ((speed, compare_speed), (quality, compare_perplexity)):
        command.add_argument("models", nargs="+", help="the first is the baseline")
        command.set_defaults(run=run)
    speed.add_argument("--gguf")
    speed.add_argument("--llama-server", default="llama-server")
    speed.add_argument("--llama-flags", default="-np 1 -c 4096")
    speed.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["single"])
    speed.add_argument("--rounds", type=int, default=ROUNDS)
    quality.add_argument("--passages", type=int, default=12)
    quality.add_argument("--passage-tokens", type=int, default=256)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
