"""Formats for durations, numbers and percentages."""

UNITS = ((86_400_000, "days", 2), (3_600_000, "h", 2), (60_000, "min", 2), (1000, "s", 1))


def duration(ms: float) -> str:
    for size, unit, least in UNITS:
        if ms >= least * size:
            return f"{figure(ms / size)} {unit}"
    return f"{figure(ms)} ms"


def figure(value: float) -> str:
    """Rounds to about three significant digits."""
    if 0 < value < 0.001:
        return f"{value:.1e}"
    return f"{value:,.0f}" if value >= 100 else f"{float(f'{value:.3g}'):g}"


def percent(share: float) -> str:
    """Never rounds up to 100% or down to 0%."""
    if 0 < share < 0.01 or 0.99 < share < 1:
        return f"{min(max(share, 0.001), 0.999):.1%}"
    return f"{share:.0%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
