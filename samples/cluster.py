#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Run a file of rdmastress commands on many nodes, and merge their JSON reports.

    samples/cluster.py 'node[01-64]' samples/leaks.conf >report.json

After "status", it also says which nodes differ from the rest.
ClusterShell reaches the nodes with ssh, whose options belong in ~/.ssh/config.
The exit status is 0 for a pass, 1 for a finding, 4 if all was skipped, and otherwise 2.
"""

import argparse
import base64
import json
import shlex
import sys
from typing import Any

from ClusterShell.NodeSet import NodeSet, NodeSetException
from ClusterShell.Task import task_self

Report = dict[str, Any]

# The worst verdict comes first.
STATUS = {"fail": 1, "error": 2, "inconclusive": 2, "pass": 0, "skip": 4}
TOTALS = ("pass", "fail", "inconclusive", "skip")
PORT_FACTS = ("state", "gbps", "mtu")
LARGEST_WRITE = 64 * 1024
# A faulty driver can take its node down, and ssh would wait for hours.
KEEP_ALIVE = "-oServerAliveInterval=10 -oServerAliveCountMax=6"

# The file goes in one write, so that all of it is checked before anything runs. The
# last line lists the node's devices, and makes the whole report JSON. Standard input
# ends when the connection does, and that interrupts the write.
REMOTE = """
test -c /dev/rdmastress || modprobe rdmastress || exit
exec 3<>/dev/rdmastress 4<&0
echo {commands} | base64 -d | dd bs=128K iflag=fullblock status=none >&3 &
writer=$!
(read -r _ <&4; kill $writer) >/dev/null 2>&1 3>&- &
wait $writer
kill $! 2>/dev/null
echo 'devices format=json' >&3
cat <&3
"""


def failure(message: str) -> Report:
    """Stand in for the report of a node that sent none."""
    return {"verdict": "error", "errors": [{"message": message}]}


def run_verdicts(report: Report) -> list[str]:
    """Leave out the list of devices, which always passes and vouches for nothing."""
    return [run["verdict"] for run in report.get("runs", [])[:-1]]


def decode(output: bytes, complaint: bytes) -> Report:
    try:
        report = json.loads(output)
    except ValueError:
        return failure(complaint.decode(errors="replace") or "no JSON report")
    if not isinstance(report, dict) or report.get("verdict") not in STATUS:
        return failure("not a report of rdmastress")
    if report["verdict"] == "pass" and "pass" not in run_verdicts(report):
        report["verdict"] = "skip"
    return report


def collect(nodes: NodeSet, commands: bytes, user: str) -> dict[str, Report]:
    task = task_self()
    task.set_info("ssh_user", user)
    task.set_info("ssh_options", f"{task.info('ssh_options') or ''} {KEEP_ALIVE}")
    script = REMOTE.format(commands=base64.b64encode(commands).decode())
    shell = "sh" if user == "root" else "sudo -n sh"
    task.run(f"{shell} -c {shlex.quote(script)}", nodes=nodes, stderr=True, stdin=True)
    return {
        node: decode(task.node_buffer(node), task.node_error(node)) for node in nodes
    }


def settings(report: Report) -> dict[str, Any]:
    """Return what "status" has found, of the things that should be the same on every node."""
    runs = [
        run for run in report.get("runs", []) if "ports" in run and "objects" in run
    ]
    if not runs:
        return {}
    found = {
        "kernel": report.get("kernel"),
        "the list of devices": sorted({run["device"]["name"] for run in runs}),
    }
    for run in runs:
        device = run["device"]
        name = device["name"]
        for key in ("driver", "firmware"):
            found[f"{name} {key}"] = device[key]
        for row in run["objects"]:
            found[f"{name} max_{row['object']}"] = row["advertised"]
        for port in run["ports"]:
            number = port["port"]
            for key in PORT_FACTS:
                found[f"{name}/{number} {key}"] = port[key]
            # A job gives all its nodes the same GID index.
            for gid in run["gids"]:
                if gid["port"] == number:
                    family = " IPv4" if gid["gid"].startswith("::ffff:") else ""
                    found[f"{name}/{number} GID {gid['index']}"] = gid["type"] + family
    return found


def differences(reports: dict[str, Report]) -> list[Report]:
    """List each setting that has several values, with the nodes of each, the rarest first."""
    of_nodes = {node: settings(report) for node, report in reports.items()}
    listed = []
    for what in dict.fromkeys(what for found in of_nodes.values() for what in found):
        # A node that lacks a whole device differs in its list of devices.
        device = what.split()[0].split("/")[0]
        groups: dict[str, list[str]] = {}
        for node, found in of_nodes.items():
            if what in found or f"{device} driver" in found:
                groups.setdefault(json.dumps(found.get(what)), []).append(node)
        if len(groups) > 1:
            ranked = sorted(groups.items(), key=lambda group: len(group[1]))
            values = [
                {"value": json.loads(text), "nodes": nodes} for text, nodes in ranked
            ]
            listed.append({"what": what, "values": values})
    return listed


def describe(difference: Report) -> str:
    """Say how the nodes differ. JSON's escapes keep a node's text from the terminal."""
    values = [
        f"{json.dumps(entry['value'])} on {NodeSet.fromlist(entry['nodes'])}"
        for entry in difference["values"]
    ]
    what = json.dumps(difference["what"])[1:-1]
    return f"differs: {what} is {', '.join(values[:-1])}, and {values[-1]}"


def merge(reports: dict[str, Report]) -> Report:
    """Make one report of the usual form, in which each entry names its node."""
    verdicts = {node: report["verdict"] for node, report in reports.items()}
    runs = [verdict for report in reports.values() for verdict in run_verdicts(report)]
    merged: Report = {
        "version": 1,
        "verdict": min(verdicts.values(), key=list(STATUS).index),
        "totals": {verdict: runs.count(verdict) for verdict in TOTALS},
        "nodes": verdicts,
        "differences": differences(reports),
    }
    for key in ("findings", "errors", "runs"):
        merged[key] = [
            {"node": node, **entry}
            for node, report in reports.items()
            for entry in report.get(key, [])
        ]
    return merged


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("nodes", help="such as node[01-64] or @compute")
    parser.add_argument("commands", type=argparse.FileType("rb"), help="a file, or -")
    parser.add_argument("--user", default="root", help="one who needs no sudo password")
    arguments = parser.parse_args()

    try:
        nodes = NodeSet(arguments.nodes)
    except NodeSetException as error:
        parser.error(f"nodes: {error}")
    if not nodes:
        parser.error("nodes: the set is empty")
    commands = arguments.commands.read(LARGEST_WRITE) + b"\n"
    if len(commands) > LARGEST_WRITE:
        parser.error("commands: the file is over 64 KiB")

    merged = merge(collect(nodes, commands, arguments.user))
    json.dump(merged, sys.stdout, indent=1)
    print()
    for difference in merged["differences"]:
        print(describe(difference), file=sys.stderr)
    for verdict in STATUS:
        if having := [node for node in nodes if merged["nodes"][node] == verdict]:
            print(f"{verdict}: {NodeSet.fromlist(having)}", file=sys.stderr)
    return STATUS[merged["verdict"]]


if __name__ == "__main__":
    sys.exit(main())
