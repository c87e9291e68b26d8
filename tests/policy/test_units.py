import datetime

import pytest

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.policy import units

NONSENSE = ["", "lots", "1,5", "1 000", "-3", "nan", "1e999", 0, -1, True, None, [1], 10**400]


@pytest.mark.parametrize(
    ("parse", "typed", "value"),
    [
        (units.parse_size, "200MiB", 200 * 2**20),
        (units.parse_size, " 2 gb ", 2 * 10**9),
        (units.parse_size, "8.3MB", 8_300_000),
        (units.parse_size, "1.5Gi", 3 * 2**29),
        (units.parse_size, "1e6", 10**6),
        (units.parse_size, 5e9, 5 * 10**9),
        (units.parse_byte_rate, "1.5 GB/s", 1.5e9),
        (units.parse_byte_rate, "200MiB", 200 * 2**20),
        (units.parse_byte_rate, "10 kB / sec", 10_000),
        (units.parse_seconds, "15m", 900),
        (units.parse_seconds, "12h", 43_200),
        (units.parse_seconds, "1h 30min", 5400),
        (units.parse_seconds, "2 Days", 172_800),
        (units.parse_seconds, "250ms", 0.25),
        (units.parse_seconds, "90", 90),
        (units.parse_seconds, datetime.timedelta(minutes=2), 120),
        (units.parse_count, "16", 16),
        (units.parse_flag, False, False),
    ],
)
def test_values_are_read_as_people_type_them(parse, typed, value):
    assert parse(typed, "setting") == value


@pytest.mark.parametrize(
    ("parse", "wrong"),
    [
        (units.parse_size, [*NONSENSE, "12h", "1GB/s", "1GB 5MB", "5Gb"]),
        (units.parse_byte_rate, [*NONSENSE, "100 Mbps", "100Mb/s", "1GB/h"]),
        (units.parse_seconds, [*NONSENSE, "1h30", "5MB", "1:30"]),
        (units.parse_count, [*NONSENSE, 1.5, "4k"]),
        (units.parse_flag, ["False", None, 2]),
    ],
)
def test_nonsense_names_the_setting(parse, wrong):
    for value in wrong:
        with pytest.raises(SettingError, match=r"^the_setting"):
            parse(value, "the_setting")


def test_zero_is_a_time_where_allowed():
    assert units.parse_seconds("0s", "grace", zero=True) == 0


def test_a_choice_ignores_case_and_lists_the_options():
    assert units.parse_choice(" Auto", "route", ["auto", "local"]) == "auto"
    with pytest.raises(SettingError, match="route must be one of 'auto', 'local'"):
        units.parse_choice("fast", "route", ["auto", "local"])


def test_sizes_and_times_print_short():
    assert [units.format_size(n) for n in (0, 1536, 2**41)] == ["0 B", "1.5 KiB", "2.0 TiB"]
    assert [units.format_seconds(n) for n in (0.25, 90, 21_600)] == ["0.25 s", "90 s", "6 h"]
