"""The settings that only `shoal batch` has."""

from dataclasses import dataclass

from shoal._fields import BOOLEAN, NUMBER, Settings, Rule, integer, number, setting


def _parse_share(value: object) -> float:
    is_percent = isinstance(value, str) and value.endswith("%")
    return float(NUMBER.parse(f"{str(value)[:-1].strip()}e-2" if is_percent else value))


_SHARE = Rule("", _parse_share, "SHARE").where("a share from 0 to 1, such as 0.05 or 5%", lambda x: 0 <= x <= 1)


@dataclass(frozen=True, kw_only=True)
class BatchConfig(Settings):
    """How a batch job treats its rows and its earlier results."""

    max_failed_share: float = setting(0.05, _SHARE, "Exit with status 1 if more of the rows than this have failed.")
    retry_failed: bool = setting(False, BOOLEAN, "Run the rows that failed again, in place of their error rows.")
    redo_changed: bool = setting(False, BOOLEAN, "Replace the answers to rows that were edited since.")
    window: int = setting(1024, integer(1, 2**20), "Rows read ahead and sorted by prefix. 1 keeps the file's order.")
    part_seconds: float = setting(30, number(0.1, 86_400), "The longest that a result waits for an object store.")
