"""The settings that only `shoal batch` has."""

from dataclasses import dataclass

from shoal._fields import BOOLEAN, NUMBER, Rule, Settings, integer, number, setting


def _parse_fraction(value: object) -> float:
    is_percent = isinstance(value, str) and value.endswith("%")
    return float(NUMBER.parse(f"{str(value)[:-1].strip()}e-2" if is_percent else value))


_FRACTION = Rule("", _parse_fraction, "SHARE").where("a share from 0 to 1, such as 0.05 or 5%", lambda x: 0 <= x <= 1)


@dataclass(frozen=True, kw_only=True)
class BatchConfig(Settings):
    """The settings of a batch job: how it orders its rows, and how it treats failures and earlier results."""

    max_failed_share: float = setting(
        0.05, _FRACTION, "Exit with status 1 if more than this fraction of the rows failed."
    )
    retry_failed: bool = setting(False, BOOLEAN, "Run the rows that failed again, and replace their errors.")
    redo_changed: bool = setting(
        False, BOOLEAN, "Run rows again that were edited after they were answered, and replace their results."
    )
    window: int = setting(
        1024,
        integer(1, 2**20),
        "The number of rows read ahead and sorted, so that they hit the prefix cache. 1 keeps the file's order.",
    )
    part_seconds: float = setting(
        30,
        number(0.1, 86_400),
        "With an object store as the output, upload buffered results after at most this many seconds.",
    )
