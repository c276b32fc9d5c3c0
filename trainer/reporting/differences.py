"""What differs between runs, beside their settings, from what they have stored. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from typing import Any

Facts = dict[str, Any]
Table = dict[str, list[Any]]
"""For each fact that differs, its value in each run."""

_PLACES = "path", "origin", "in shards", "seen images"


def differences_of_runs(starts: Sequence[list[Facts]], infos: Sequence[Facts]) -> dict[str, Table]:
    """By cause, from each run's lines of provenance.jsonl and the state.json of its newest checkpoint."""
    described = [_describe(own, info) for own, info in zip(starts, infos, strict=True)]
    found = {cause: _differing([each[cause] for each in described]) for cause in described[0]}
    has_other_libraries = any(not name.startswith("the number") for name in found["arithmetic"])
    found["data"] |= _sets_that_differ([info.get("fingerprints", {}) for info in infos], has_other_libraries)
    found["program"] |= _layers_that_differ([info["layers"] for info in infos if "layers" in info], len(infos))
    if all(infos):  # A part that only one of them was given is a difference too.
        given = [{name: info.get("given", {}).get(name) for name in ("loss_fn", "optimizer")} for info in infos]
        found["program"] |= _differing(given)
    return found


def _describe(starts: list[Facts], info: Facts) -> dict[str, Facts]:
    latest = {name: value for start in starts for name, value in start.items()}
    data = info.get("data") or latest.get("data", {})
    machines = [machine for start in starts for machine in start.get("hardware", ())]
    ranks = [sum(machine["ranks"] for machine in start.get("hardware", ())) for start in starts]
    on_cpus = [machine for machine in machines if machine["device"] == "cpu"]
    versions = {f"the version of {name}": version for name, version in latest.get("versions", {}).items()}
    arithmetic = {
        "the number of ranks": _each_once(ranks),
        "the number of threads": _each_once(m["threads"] for m in on_cpus),
    }
    arithmetic["the device"] = _each_once(each["cpu"] if each in on_cpus else each["device"] for each in machines)
    task = {"the task": info["task"].rpartition(":")[2]} if info else {}
    return {
        "initial weights": {"their checksum": latest["initial_weights"]} if "initial_weights" in latest else {},
        "data": {name: value for name, value in data.items() if name not in _PLACES},
        "program": task | info.get("given", {}),
        "arithmetic": versions | info.get("environment", {}) | arithmetic,
    }


def _each_once(values: Any) -> str:
    return ", ".join(map(str, dict.fromkeys(values)))


def _differing(facts: Sequence[Mapping[str, Any]]) -> Table:
    """Among the facts that all have. A library that only one run has imported is no difference."""
    table = {name: [each[name] for each in facts] for name in facts[0] if all(name in each for each in facts)}
    return {name: values for name, values in table.items() if any(value != values[0] for value in values)}


def _sets_that_differ(fingerprints: list[Facts], has_other_arithmetic: bool) -> Table:
    """Runs with the same content get the same number. The bits of loaded samples depend on the libraries."""

    def is_same(one: Facts, other: Facts) -> bool:
        held = set(one["held"]), set(other["held"])
        pairs = [pair for pair in zip(one["samples"], other["samples"], strict=False) if None not in pair]
        is_known_by_content = has_other_arithmetic and held[0] and held[0] == held[1]
        has_same_samples = is_known_by_content or all(ours == theirs for ours, theirs in pairs)
        return bool(has_same_samples) and not (held[0] - held[1] and held[1] - held[0])

    table = {}
    for name in (name for name in fingerprints[0] if all(name in each for each in fingerprints)):
        sets = [each[name] for each in fingerprints]
        firsts = [next(place for place, other in enumerate(sets) if is_same(own, other)) for own in sets]
        if any(firsts):
            table[f"the {name} set"] = [f"content {1 + sorted(set(firsts)).index(first)}" for first in firsts]
    return table


def _layers_that_differ(layers: list[Mapping[str, str]], runs: int) -> Table:
    """The first place that has another layer."""
    if len(layers) < runs:
        return {}
    by_path = [{path: kind for kind, paths in each.items() for path in paths.split()} for each in layers]
    paths = dict.fromkeys(path for each in by_path for path in each)
    table = _differing([{f"the layer {path}": each.get(path) for path in paths} for each in by_path])
    return dict(list(table.items())[:1])
