"""Stands in for gcloud, xpk, docker, kubectl, sbatch or Python: it logs its arguments, offline.

As kubectl it saves the manifest. As docker it copies the build context.

As gcloud it also behaves as the source of version 528 does, with a folder for each worker:

- `ssh` and `scp` exit with 0 if the node has gone, having reached no worker.
- `ssh` runs 64 workers at a time, whatever --batch-size says, and waits for each batch.
- `ssh` runs a command again after a connection has dropped.

Each slice takes the next of OUTCOMES:

    done         the job ends well, once every worker has started it
    broken       it fails on one worker
    preempted    the slice is taken away once the job has started
    gone         it is taken away before any worker is reached
    unreachable  it stays active, and no worker can be reached
    dropped      the job ends well, and each connection drops once
    taken        a slice of that name is already there
    denied       `docker push` fails
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

BATCH = 64
# In place of the script that installs the package and runs Python. JAX, too, waits for every host.
WORKER = """[[ $1 == -c ]] && exit 0
cd ~ && printf '%s\\0' "$@" >arguments && echo started >>starts
printf %s "$LIBTPU_INIT_ARGS" >libtpu_init_args
for _ in {1..60}; do
  started=(../*/starts)
  [[ ${#started[@]} == "$WORKERS" ]] && break
  sleep 0.5
done
[[ ${#started[@]} == "$WORKERS" ]] || exit 1
[[ $OUTCOME == broken && $PWD == */1 ]] && echo "The loss is not finite." && exit 1
exit 0
"""


def on_workers(command, homes, outcome):
    # After unpacking, the project's own script gives way to the one above.
    command = command.replace(
        " && bash ", " && cp ../worker.sh incantation/launch/tpu_worker.sh && bash "
    )
    os.environ.pop("LIBTPU_INIT_ARGS", None)  # ssh does not forward the environment.
    statuses = []
    for first in range(0, len(homes), BATCH):
        batch = [
            subprocess.Popen(
                ["sh", "-c", command], cwd=home, env=os.environ | dict(HOME=home, OUTCOME=outcome)
            )
            for home in homes[first : first + BATCH]
        ]
        statuses += [each.wait() for each in batch]
    return max(statuses)


def gcloud(words, calls, root):
    verb, number = words[3], sum("create" in call for call in calls)
    outcome, slice_ = os.environ["OUTCOMES"].split()[number - 1], root / f"slice-{number}"
    homes = [slice_ / str(index) for index in range(int(os.environ["WORKERS"]))]
    command = next((word[10:] for word in words if word.startswith("--command=")), "")
    has_gone = (slice_ / "gone").exists()
    if verb == "create":
        for home in homes:
            home.mkdir(parents=True)
        (slice_ / "worker.sh").write_text(WORKER)
        return int(outcome == "taken")
    if verb == "describe":
        print("SUSPENDED" if has_gone else "ACTIVE")
    elif outcome == "gone" and verb == "scp":
        (slice_ / "gone").touch()
    elif has_gone or outcome == "unreachable":
        pass
    elif verb == "scp":
        for home in homes:
            shutil.copy(words[4], home)
    elif verb == "ssh":
        if outcome == "dropped" and "follow" in command and not (slice_ / "dropped").exists():
            (slice_ / "dropped").touch()
            return 255
        for _ in range(1 + (outcome == "dropped")):
            status = on_workers(command, homes, outcome)
        if outcome == "preempted" and "incantation_jax" in command:
            (slice_ / "gone").touch()
        return status
    return 0


if __name__ == "__main__":
    log = Path(os.environ["CALLS"])
    with log.open("a") as file:
        print(json.dumps(sys.argv[1:]), file=file)
    tool = Path(sys.argv[0]).name
    if tool == "kubectl":
        (log.parent / "jobset.json").write_text(sys.stdin.read())
    elif tool == "docker" and sys.argv[1] == "build":
        shutil.copytree(sys.argv[-1], log.parent / "context")
    elif tool == "docker":
        sys.exit(os.environ["OUTCOMES"] == "denied")
    elif tool == "gcloud":
        sys.exit(gcloud(sys.argv[1:], map(json.loads, log.read_text().splitlines()), log.parent))
