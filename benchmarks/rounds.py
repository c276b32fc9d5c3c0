"""Contenders take turns, so that a machine's drift affects them all alike, and are compared round by round."""

import statistics
import sys


def race(contenders, rounds):
    """Call each contender once in every round, in alternating order, and return its results by round."""
    results = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(contenders[name]())
            print(f"{name}, round {number + 1}: {results[name][-1]}", file=sys.stderr, flush=True)
    return results


def ratio(numerators, denominators):
    """The median of the rounds' ratios, and their range. It is called level if that range includes 1."""
    ratios = [above / below for above, below in zip(numerators, denominators, strict=True)]
    verdict = ", level" if min(ratios) <= 1 <= max(ratios) else ""
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f}){verdict}"
