"""What runs on this machine, checked against the reference."""

import dataclasses
import json

from fusequant.doctor import checks, machine
from fusequant.doctor.isolation import Worker
from fusequant.models.progress import progress


def run(as_json: bool, time_limit: float) -> bool:
    """Print the report, and say whether every check passed."""
    with Worker(time_limit) as worker:
        facts, found = machine.versions(), worker.run(machine.survey)
        if found.passed:
            facts |= found.detail["facts"]
            chosen = checks.for_device(found.detail["device"], found.detail["arch"])
            results = {name: worker.run(check) for name, check in progress(chosen.items(), "Checking")}
        else:
            results = {"finding the device": found}
    failed = sum(not result.passed for result in results.values())
    if as_json:
        listed = [{"check": name, **dataclasses.asdict(result)} for name, result in results.items()]
        print(json.dumps({"machine": facts, "checks": listed, "passed": not failed}, indent=1))
    else:
        print(*(f"{name}: {value}" for name, value in facts.items()), "", sep="\n")
        for name, result in results.items():
            print(f"{'ok' if result.passed else 'FAILED':6}  {name}: {result.detail}")
        print(f"\n{len(results) - failed} of {len(results)} checks passed")
    return not failed
