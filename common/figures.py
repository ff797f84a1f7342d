"""Numbers as text for people, in the events and on a terminal."""


def figure(value: float | None) -> str:
    """Returns a metric's value with at least three digits. JSON has None for a value that was not finite."""
    if value is None:
        return "not finite"
    if value and not 1e-3 <= abs(value) < 1e6:
        return f"{value:.3e}"
    return f"{value:.{1 if abs(value) >= 1000 else 5 if 0 < abs(value) < 0.01 else 4}f}"


def speed(samples_per_second: float) -> str:
    return f"{samples_per_second:,.0f}" if samples_per_second >= 100 else f"{samples_per_second:.3g}"
