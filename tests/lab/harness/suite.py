"""The check runner, assertions and polling."""

import fnmatch
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn


class CheckError(Exception):
    """An assertion of a check failed."""


def expect(condition: object, message: str) -> None:
    if not condition:
        raise CheckError(message)


def expect_equal(description: str, actual: object, expected: object) -> None:
    expect(actual == expected, f"{description}: expected {expected!r}, actual {actual!r}")


def wait_until[T](
    description: str, predicate: Callable[[], T | None], timeout_seconds: float = 180, interval_seconds: float = 0.25
) -> T:
    """Returns the first truthy result of `predicate`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        expect(time.monotonic() < deadline, f"timed out after {timeout_seconds} s waiting for {description}")
        time.sleep(interval_seconds)
    return result


def run_checks[T](checks: Sequence[Callable[[T], str]], fleet: T, print_diagnostics: Callable[[], None]) -> NoReturn:
    """Runs the checks that the command line's glob patterns match, or all of them. Each returns its measurements."""
    by_name = {check.__name__.removeprefix("check_"): check for check in checks}
    selected_names = []
    for pattern in sys.argv[1:] or ["*"]:
        if not (matches := fnmatch.filter(by_name, pattern)):
            sys.exit(f"unknown check: {pattern}. Valid checks: {', '.join(by_name)}")
        selected_names += matches

    failure_count = 0
    for name in selected_names:
        start_time = time.monotonic()
        try:
            summary = by_name[name](fleet)
            print(f"ok    {name} ({time.monotonic() - start_time:.0f} s): {summary}")
        except Exception as error:  # noqa: BLE001 - any exception fails only this check
            failure_count += 1
            print(f"FAIL  {name} ({time.monotonic() - start_time:.0f} s): {error}")
            traceback.print_exc(file=sys.stdout)
            print_diagnostics()
    print(f"{len(selected_names) - failure_count} passed, {failure_count} failed")
    sys.exit(1 if failure_count else 0)
