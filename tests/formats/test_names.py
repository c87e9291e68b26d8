import pytest

from tfckpt_hooks.formats import names


def test_a_shard_name_comes_apart():
    suffix = names.data_suffix(1, 64)
    parsed = names.parse_file_name(f"my-model.ckpt-100.{suffix}")
    assert parsed == ("my-model.ckpt-100", "my-model.ckpt", 100, "data-00001-of-00064")


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint",
        "model.ckpt.index",
        "m-1.index.tempstate7",
        "m-1_temp/part-0.index",
        "m-1.index\n",
    ],
)
def test_other_names_are_not_checkpoint_files(name):
    assert names.parse_file_name(name) is None


def test_the_folder_of_a_listed_path_is_ignored():
    assert names.prefix_of("gs://old/run-3/model.ckpt-7") == "model.ckpt-7"
