"""Draft teesched.toml from the running cluster.

Nodes are recognised by the features that `teesched doctor` prints for them: sev, sev-es, sev-snp,
tdx, sgx1 and sgx2.
"""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from teesched import userfiles
from teesched._core import TeeschedError, tees
from teesched.slurm import scontrol
from teesched.slurm.scontrol import Fields

EXAMPLES = """\
  teesched init
  teesched init -o /etc/slurm/teesched.toml
"""
HEADING = (
    "# Drafted by `teesched init`. Read it, then run `teesched doctor`. See teesched.toml(5).\n"
)
# Each TEE, with the GRES that counts its key slots.
TEES = dict(tees())
ALIASES = {"snp": "sev-snp", "sgx": "sgx1"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="write a new file instead of printing"
    )


def run(args: argparse.Namespace) -> int:
    partitions = scontrol.show("partition")
    platforms = dict(_platforms(partitions, scontrol.show("node"), scontrol.config()))
    if not platforms:
        raise TeeschedError(
            f"no node has one of the features {', '.join(TEES)}; run `teesched doctor` on a TEE "
            "node, and add the lines that it prints to slurm.conf"
        )
    defaults = [name for name, fields in partitions.items() if fields["Default"] == "YES"]
    draft = {"format": 1, "default_partitions": defaults, "platform": platforms}
    text = HEADING + tomli_w.dumps(draft)
    if args.output is None:
        print(text, end="")
    elif args.output.exists():
        raise TeeschedError(f"{args.output} exists; move it away, or leave out -o to see the draft")
    else:
        userfiles.write(args.output, text.encode())
        args.output.chmod(0o644)
    return 0


def _tees(node: Fields) -> dict[str, str]:
    """Return the node's TEEs, each with the feature that marks it."""
    named = {feature.lower().replace("_", "-"): feature for feature in scontrol.features(node)}
    found = {ALIASES.get(name, name): feature for name, feature in named.items()}
    # An SGX2 node also runs SGX1 enclaves, but not at SGX1's cost.
    return {
        tee: found[tee] for tee in TEES if tee in found and not (tee == "sgx1" and "sgx2" in found)
    }


def _platforms(
    partitions: Mapping[str, Fields], nodes: Mapping[str, Fields], config: Fields
) -> Iterator[tuple[str, dict[str, Any]]]:
    for tee in TEES:
        members = {name: scontrol.nodes_in(name, nodes).values() for name in partitions}
        own = {name: [n for n in members[name] if tee in _tees(n)] for name in partitions}
        # The partition that is most this TEE's own, and then the one with most of its nodes.
        usable = [name for name in partitions if own[name]]
        if usable:
            best = max(
                usable, key=lambda name: (len(own[name]) / len(members[name]), len(own[name]))
            )
            yield tee, _platform(tee, partitions[best], own[best], config)


def _platform(tee: str, partition: Fields, nodes: list[Fields], config: Fields) -> dict[str, Any]:
    def fewest(gres: str) -> int:
        return min(scontrol.gres(node, gres) for node in nodes)

    memory = scontrol.memory_rules(partition, config)
    keys = {
        "tee": tee,
        "partition": partition["PartitionName"],
        "constraint": _tees(nodes[0])[tee],
        "max_time_min": scontrol.minutes(partition["MaxTime"]),
        "default_time_min": scontrol.minutes(partition["DefaultTime"]),
        **scontrol.capacity(partition, nodes),
        "max_mem_per_cpu_mib": memory.get("max_per_cpu_mib"),
        "default_mem_per_cpu_mib": memory.get("default_per_cpu_mib"),
    }
    if (slots := TEES[tee]) and fewest(slots):
        keys["key_slot_gres"] = slots
    if not slots and fewest("epc"):
        keys |= {"epc_gres": "epc", "epc_mib": fewest("epc")}
    if tee == "sgx2":
        keys["edmm"] = True
    return {key: value for key, value in keys.items() if value is not None}
