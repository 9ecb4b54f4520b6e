import pytest

import fmc_utils as fmc
from fmc_utils.models.labels import find_label, get_class_names, list_class_names


@pytest.mark.parametrize("label", [504, "504", "coffee mug", " Coffee_Mug", "n03063599"])
def test_find_label_accepts_index_name_and_wnid(label):
    assert find_label(label, fmc.get_imagenet_classes()) == 504


def test_find_label_matches_config_names_and_imagenet_synonyms():
    names = get_class_names(fmc.load_classifier("google/vit-base-patch16-224"), 1000)
    assert names[0] == "tench, Tinca tinca"
    assert find_label("tinca tinca", names) == 0
    assert find_label("studio couch", fmc.get_imagenet_classes()) == 831
    assert find_label("couch", names) == 831


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("mug", "no class 'mug'. Did you mean 'coffee mug'"),
        ("missile", "657 .* or 744"),
        (-1, "0 to 999"),
    ],
)
def test_find_label_lists_alternatives_for_unknown_or_ambiguous_label(label, message):
    with pytest.raises(ValueError, match=message):
        find_label(label, fmc.get_imagenet_classes())


@pytest.mark.parametrize(
    "names",
    [
        {"cup": 1, "cat": 0},
        {1: "cup", 0: "cat"},
        {"1": "cup", "0": "cat"},
        {"cup": "1", "cat": "0"},
        ("cat", "cup"),
        {"cat": None, "cup": None}.keys(),
    ],
)
def test_find_label_uses_the_indices_of_a_mapping(names):
    assert find_label("cup", names) == 1
    assert find_label(1, names) == 1
    assert list_class_names(names) == ["cat", "cup"]


def test_list_class_names_treats_numeric_keys_with_integer_values_as_names():
    assert list_class_names({"0": 1, "1": 0}) == ["1", "0"]


def test_only_find_label_accepts_a_mapping_with_missing_indices():
    assert find_label("cup", {"cup": 968, "cat": 281}) == 968
    with pytest.raises(ValueError, match="indices 0 to 1"):
        list_class_names({"cup": 968, "cat": 281})


@pytest.mark.parametrize(
    "names", [{"cup", "cat"}, frozenset({"cup"}), "cup", {"cup": "mug"}, {"cup": 0, "cat": 0}, []]
)
def test_find_label_rejects_names_without_unique_indices(names):
    with pytest.raises((TypeError, ValueError), match="class_names"):
        find_label("cup", names)
