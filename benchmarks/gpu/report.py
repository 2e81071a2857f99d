"""Prints a check, or a figure beside its target."""


def report_check(name: str, passed: bool, detail: str = "") -> bool:
    print(f"{'ok  ' if passed else 'FAIL'} {name} {detail}", flush=True)
    return passed


def report_ratio(name: str, ratio: float, minimum: float = 0, maximum: float = float("inf")) -> None:
    """A missed target is a finding, and fails no part."""
    target = f"at least {minimum}" if minimum else f"at most {maximum}"
    status = "MET " if minimum <= ratio <= maximum else "MISS"
    print(f"{status} {name}: {ratio:.2f}, target {target}", flush=True)
