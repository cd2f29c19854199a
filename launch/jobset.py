"""Prints the JobSet that runs Python on every host of some GKE TPU slices, for launch/gke.sh."""

import argparse
import json
from typing import Any

from incantation_jax import cli
from incantation_jax.core.errors import UserError
from incantation_jax.runtime import chips, elsewhere

_ACCELERATOR_LABELS = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
    "tpu7x": "tpu7x",
}
_CHIPS_PER_HOST = 4
_CHECKPOINT_GRACE_SECONDS = 300  # From SIGTERM to SIGKILL.


def _escape_variables(text: str) -> str:
    """Kubernetes expands $(NAME) in a container's command and environment, and reads $$ as $."""
    return text.replace("$", "$$")


def _parse_labels(text: str) -> dict[str, str]:
    labels = {}
    for pair in filter(None, text.split(",")):
        label, separator, value = pair.partition("=")
        if not (label and separator):
            raise UserError(f"--node-selector takes LABEL=VALUE pairs, not {pair!r}.")
        labels[label] = value
    return labels


def _count_hosts(topology: chips.Topology) -> int:
    """Returns the number of hosts in one slice."""
    chip_count = topology.chips // topology.slices // topology.chip.devices_per_chip
    if topology.family not in _ACCELERATOR_LABELS or chip_count % _CHIPS_PER_HOST:
        raise UserError(
            f"--type must be a TPU slice of hosts with {_CHIPS_PER_HOST} chips each, such as "
            f"v6e-4, v5p-8 or tpu7x-8, not {topology}."
        )
    return chip_count // _CHIPS_PER_HOST


def _build_pod_spec(args: argparse.Namespace, topology: chips.Topology) -> dict[str, Any]:
    slice_name, _ = elsewhere.tpu_shape(topology)
    container = {
        "name": "worker",
        "image": args.image,
        "command": ["bash", "launch/tpu_worker.sh", *map(_escape_variables, args.python_arguments)],
        "env": [{"name": "LIBTPU_INIT_ARGS", "value": _escape_variables(args.libtpu_init_args)}],
        "resources": {"limits": {"google.com/tpu": _CHIPS_PER_HOST}},
    }
    return {
        "containers": [container],
        "nodeSelector": {
            "cloud.google.com/gke-tpu-accelerator": _ACCELERATOR_LABELS[topology.family],
            "cloud.google.com/gke-tpu-topology": slice_name.partition(":")[2],
            **_parse_labels(args.node_selector),
        },
        "serviceAccountName": args.service_account,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": _CHECKPOINT_GRACE_SECONDS,
        # Traffic between slices bypasses the pod network.
        "hostNetwork": True,
        "dnsPolicy": "ClusterFirstWithHostNet",
    }


def build_jobset(args: argparse.Namespace) -> dict[str, Any]:
    """One Job for each slice, with one pod for each host. If any pod fails, all restart."""
    topology = chips.read_topology(args.topology)
    host_count = _count_hosts(topology)
    job_spec = {
        "completionMode": "Indexed",
        "completions": host_count,
        "parallelism": host_count,
        "backoffLimit": 0,
        "template": {"spec": _build_pod_spec(args, topology)},
    }
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {
            "name": args.name,
            "labels": {"kueue.x-k8s.io/queue-name": args.queue} if args.queue else {},
            # A node pool is one slice, so each Job must have one to itself.
            "annotations": {
                "alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"
            },
        },
        "spec": {
            "failurePolicy": {"maxRestarts": args.restarts},
            "replicatedJobs": [
                {"name": "slice", "replicas": topology.slices, "template": {"spec": job_spec}}
            ],
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--name", "--image", "--topology", "--service-account", "--libtpu-init-args"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--restarts", type=int, required=True)
    parser.add_argument("--queue")
    parser.add_argument("--node-selector", default="")
    parser.add_argument("python_arguments", nargs="+")
    print(json.dumps(build_jobset(parser.parse_args()), indent=2))


if __name__ == "__main__":
    cli.run(main)
