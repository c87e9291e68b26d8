import html.parser
import os
import random
import time

import pytest

from tests.cli.test_tending import beat
from tfckpt_hooks import open_run
from tfckpt_hooks.events import JobEnded
from tfckpt_hooks.formats import journal, names
from tfckpt_hooks.formats.journal import Start
from tfckpt_hooks.policy.goodput import LOSSES, Span

MARKUP = '<script>alert("&")</script>\x1b[2J'


def add_job(place, name, launched, step, minutes, end=None, host="tpu-0"):
    """It starts for a minute, then trains 60 steps a minute and commits every tenth minute."""
    entries = [Start(host, 1, launched, 30.0, step, False, None)]
    entries.append(Span(60.0, step, {"startup": 50.0, "restore": 10.0}, resumes=True))
    for minute in range(1, minutes + 1):
        time, reached = 60.0 + 60 * minute, step + 60 * minute
        commits = [] if minute % 10 else [(time, reached)]
        entries.append(Span(time, reached, {"training": 60.0}, 0.0, 1.0, False, commits))
    place.write(names.JOURNAL + name, b"".join(map(journal.serialize, entries + [end] * bool(end))))


def a_bad_night(place, host="tpu-0"):
    began = float(int(time.time()) - 9000)
    add_job(place, "a", began, 0, 25, JobEnded("failed", "error", host), host)
    add_job(place, "b", began + 56 * 60, 1200, 20, JobEnded("finished"))
    return place.add_run(1800, 2400)


def test_it_gives_the_parts_the_jobs_and_last_the_best_change(tfckpt, place):
    a_bad_night(place)
    found = tfckpt("report", place, "--json").json
    lost = {"startup": 100, "restore": 20, "redone": 300, "down": 1800}
    assert found["lost"] == pytest.approx({**dict.fromkeys(LOSSES, 0), **lost})
    assert (found["kept"], found["wall"], found["goodput"]) == (2400, 4620, 2400 / 4620)
    jobs = [(job["host"], job["first_step"], job["last_step"]) for job in found["jobs"]]
    assert jobs == [("tpu-0", 0, 1500), ("tpu-0", 1200, 2400)]
    lines = tfckpt("report", place).out.splitlines()
    assert lines[0] == "Goodput 51.9% over 1 h 17 min, in 2 jobs."
    assert lines[-1].startswith("To save up to 29 min 50 s: Start the job again as soon as")
    with open_run(place.url) as run, pytest.raises(TypeError):
        run.report().lost["down"] = 0


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes).get("class")))
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.text += data


def test_the_page_draws_the_run_loads_nothing_and_keeps_text_as_text(tfckpt, folder, tmp_path):
    result = tfckpt("report", a_bad_night(folder, MARKUP), "--html", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert page.tags.count(("polyline", "kept")) == 2 and ("line", "restart") in page.tags
    assert page.tags.count(("circle", "commit")) == 4
    assert not {"script", "link", "img"} & {tag for tag, _ in page.tags}
    assert not {"src", "href"} & page.attributes and "url(" not in page.text
    assert page.text.count('<script>alert("&")</script>\\x1b[2J') == 2
    assert result.status == 0 and "\x1b" not in result.out


def test_a_page_that_cannot_be_written_is_a_clear_error(tfckpt, folder, tmp_path):
    result = tfckpt("report", a_bad_night(folder), "--html", tmp_path / "no" / "page.html")
    assert result.status == 1 and "No such file or directory" in result.err


@pytest.mark.parametrize("has_heartbeat", [False, True])
def test_a_run_without_a_journal_gives_what_is_known(tfckpt, place, tmp_path, has_heartbeat):
    place.add_run(10, 20)
    if has_heartbeat:
        beat(place, state="finished", step=20)
    found = tfckpt("report", place, "--json").json
    assert found["goodput"] is None and found["unknown"] == found["wall"]
    jobs = [(job["started"], job["last_step"], job["ending"]) for job in found["jobs"]]
    assert jobs == [(None, 20, "finished")] * has_heartbeat
    out = tfckpt("report", place, "--html", tmp_path / "page.html").out
    assert "Goodput is unknown" in out and "keep none" in out and "redone" not in out
    assert ("circle", "commit") in Page(tmp_path / "page.html").tags


def test_a_folder_that_is_no_run_is_a_wrong_call(tfckpt, tmp_path):
    assert tfckpt("report", tmp_path / "missing").status == 2


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda data: data[:-90], "Damaged"),
        (lambda data: data[20:], "Damaged"),
        (lambda data: data.replace(b"1500,", b"9500,"), "Damaged"),
        (lambda data: data + b'{"a": ' + b"[" * 5000 + b"}\n\xff\0" * 1000, "Damaged"),
        (lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"), None),
        (lambda data: data + data, None),
    ],
)
def test_a_damaged_journal_gives_what_is_left_of_it(tfckpt, folder, change, note):
    name = names.JOURNAL + "b"
    a_bad_night(folder).write(name, change(folder.read(name)))
    last_write = tfckpt("report", folder, "--json").json["jobs"][0]["started"] + 77 * 60
    os.utime(folder.path / name, (last_write, last_write))
    found = tfckpt("report", folder, "--json").json
    assert found["goodput"] == pytest.approx(2400 / 4620, abs=0.015)
    assert [one.partition(",")[0] for one in found["notes"][:1]] == [note] * bool(note)


def test_a_journal_goes_on_in_a_new_file_once_the_first_is_full_or_torn(tfckpt, place):
    name = names.JOURNAL + "b"
    data = a_bad_night(place).read(name)
    cut = data.index(b"\n", 1000) + 1
    place.write(name, data[: cut + 30])
    place.write(f"{name}.{cut:012d}", data[cut:])
    found = tfckpt("report", place, "--json").json
    assert (found["goodput"], len(found["jobs"])) == (2400 / 4620, 2)


def test_junk_and_a_newer_format_are_told_of_and_passed_over(tfckpt, folder):
    a_bad_night(folder).write(names.JOURNAL + "junk", b"\x89PNG\r\n" * 100)
    folder.write(names.JOURNAL + "newer", b'{"format": 2, "text": "%s"}' % (b"x" * 50))
    folder.write(names.JOURNAL + "huge", b"")
    os.truncate(folder.path / names.JOURNAL / "huge", 2**33)
    found = tfckpt("report", folder, "--json").json
    assert found["goodput"] == 2400 / 4620 and len(found["notes"]) == 3
    assert "Upgrade the package" in " ".join(found["notes"])


@pytest.mark.parametrize("seed", range(30))
def test_no_damage_makes_it_fail_or_claim_more_work(tfckpt, folder, tmp_path, seed):
    rng = random.Random(seed)
    for name in (names.JOURNAL + "a", names.JOURNAL + "b"):
        data = bytearray((a_bad_night(folder) if name.endswith("a") else folder).read(name))
        for _ in range(rng.randrange(12)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([1, 300])] = rng.choice([b"9", b"\n", b"", b"e9", b"\xff"])
        folder.write(name, bytes(data))
    found = tfckpt("report", folder, "--json", "--html", tmp_path / "page.html").json
    parts = found["kept"] + found["unknown"] + sum(found["lost"].values())
    assert parts == pytest.approx(found["wall"]) and found["kept"] <= 2700


def test_other_commands_leave_the_journal_alone(tfckpt, folder, source):
    a_bad_night(source)
    for command in [("gc", "--older-than=0", "--yes"), ("ls",), ("verify",), ("copy", folder)]:
        result = tfckpt(command[0], source, *command[1:])
        assert result.status == 0 and "journal" not in result.out.replace(source.url, "")
    assert len([name for name in source.names() if name.startswith(names.JOURNAL)]) == 2
    assert not [name for name in folder.names() if name.startswith(names.JOURNAL)]
