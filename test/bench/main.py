"""Run the benchmarks on a private server, print a Markdown table and draw a chart."""

import argparse
import sys
from pathlib import Path

from matplotlib.figure import Figure

import cost
import ddl
import instructions
import online
import portable
import rivals
import scaling
import semaphores
import stampede
import waiting
from cluster import Cluster
from installation import CHECKOUT, Installation
from measure import connect

BENCHMARKS = {benchmark.__name__: benchmark for benchmark in (
    cost.bare_key, cost.hashed_name, cost.wrappers, cost.burst, instructions.counted,
    waiting.handoff, waiting.overshoot, scaling.flat_time, scaling.flat_memory, scaling.views,
    semaphores.free_permit, semaphores.permit_handoff,
    stampede.timeouts, stampede.waiters, stampede.renewals, stampede.many_leases,
    stampede.long_migrations, stampede.many_holds,
    ddl.pacing, online.online_ddl, online.partitions, online.limit,
    online.backfill, online.watching,
    portable.portable, rivals.redis, rivals.leases)}
SETTINGS = {"fsync": "on", "max_connections": 150, "client_min_messages": "error"}


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table_row(result):
    ours = f"{figure(result.ours[result.middle])} {result.unit}".replace(" /", "/")
    theirs = ratio = target = ""
    spread = (f" ({figure(min(result.scores))}–{figure(max(result.scores))})"
              if len(result.scores) > 1 else "")
    if result.theirs is None:
        ours += spread
    else:
        theirs = figure(result.theirs[result.middle])
        ratio = (f"{result.score:.3f}" if result.score < 1.1 else figure(result.score)) + spread
    if result.met is not None:
        target = f"≥ {result.at_least:g}" if result.at_most is None else f"≤ {result.at_most:g}"
        target += "" if result.met else ", **missed**"
    name, _, other = result.name.partition(", against ")
    return f"| {name} | {other} | {ours} | {theirs} | {ratio} | {target} |"


def draw(results, path):
    """Each headline as how many times better dbcoord does, with its spread."""
    compared = [result for result in results if result.headline]
    chart = Figure(figsize=(10, 1 + 0.4 * len(compared)), layout="tight")
    axes = chart.subplots()
    for row, result in enumerate(compared):
        gains = [score if result.unit == "/s" else 1 / score for score in result.scores]
        gain = gains[result.middle]
        axes.barh(row, gain - 1, left=1, color="#336791" if gain >= 1 else "#c47a2c")
        axes.plot([min(gains), max(gains)], [row, row], color="black", linewidth=1)
        axes.annotate(f" {figure(gain)}×", (max(*gains, 1), row), va="center")
    axes.set_yticks(range(len(compared)), [f"{r.name} ({r.unit})" for r in compared], fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.5, 500), xlabel="times better than the comparison")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    chart.savefig(path, dpi=100, metadata={"Software": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
    parser.add_argument("--chart", type=Path, default=CHECKOUT / "build" / "benchmarks.png")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")

    with Installation() as installation, Cluster(installation, SETTINGS, tcp=True) as server:
        with connect(server) as conn:
            conn.execute("CREATE EXTENSION dbcoord")
            version = conn.execute("SHOW server_version").fetchone()[0]
        results = []
        for name in args.names or BENCHMARKS:
            for result in BENCHMARKS[name](server):
                results.append(result)
                print(f"\r{table_row(result)}", file=sys.stderr)

    print(file=sys.stderr)
    print(f"PostgreSQL {version}")
    for headline in (True, False):
        print("\n| Measure | Compared with | dbcoord | Other | Ratio | Target |")
        print("|---" * 6 + "|")
        print("\n".join(table_row(result) for result in results if result.headline == headline))
    draw(results, args.chart)
    print(f"\nChart: {args.chart}")


if __name__ == "__main__":
    main()
