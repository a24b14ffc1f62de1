import statistics
import time
from collections.abc import Callable, Mapping


def time_in_turn(
    contenders: Mapping[str, Callable[[int], object]], requests: int, passes: int
) -> dict[str, float]:
    """Microseconds per request: the median of the passes, after one to warm up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(passes + 1):
        for name, run in contenders.items():
            start = time.perf_counter()
            for request in range(requests):
                run(request)
            times[name].append((time.perf_counter() - start) / requests * 1e6)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def print_times(times: dict[str, float]) -> None:
    for name, micros in times.items():
        print(f"{name:28}{micros:8.0f} us{micros / times['sparch']:8.2f} x")
