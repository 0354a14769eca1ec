"""Which of racecheck's reports the GPU tests excuse."""

import pytest

from .sanitizer import has_only_races_in

RACE = "========= Error: Race reported between Write access at {0}+0x90\n=========     and Read access at {0}+0xa0\n"
INTERNAL = "========= Internal Sanitizer Error: The Sanitizer failed to handle a hardware exception.\n"
SUMMARY = "========= RACECHECK SUMMARY: {} displayed ({})\n"


@pytest.mark.parametrize(
    ("report", "is_excused"),
    [
        (SUMMARY.format("0 hazards", "0 errors, 0 warnings"), True),
        (RACE.format("dense_dgrad") + SUMMARY.format("1 hazard", "1 error, 0 warnings"), True),
        (RACE.format("dense_dgrad") + RACE.format("down") + SUMMARY.format("2 hazards", "2 errors, 0 warnings"), False),
        (RACE.format("dense_dgrad") + SUMMARY.format("1 hazard", "1 error, 1 warning"), False),
        (INTERNAL + SUMMARY.format("1 hazard", "1 error, 0 warnings"), False),
        ("", False),
    ],
)
def test_only_the_named_kernels_races_are_excused(report, is_excused):
    assert has_only_races_in("dgrad", report) == is_excused
