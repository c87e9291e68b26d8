import pytest

from tfckpt_hooks.policy.room import room_left


@pytest.mark.parametrize(
    ("limit", "staged", "free", "room"),
    [
        (None, 70, 500, 400),
        (None, 0, 50, -50),
        (100, 30, 500, 70),
        (100, 30, 20, 20),
        (10, 30, 500, -20),
    ],
)
def test_room_is_the_limit_or_all_but_a_tenth_of_the_disk(limit, staged, free, room):
    assert room_left(limit, staged, free, disk_total=1000) == room
