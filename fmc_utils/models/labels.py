"""A classifier's class names, and the lookup of a class by name or index."""

import difflib
import reprlib
from collections.abc import Collection, Iterable, Mapping, MappingView, Sequence, Set
from numbers import Integral

type ClassNames = Collection[str] | Mapping[str, int] | Mapping[int, str] | Mapping[str, str]

IMAGENET_CLASS_COUNT = 1000
MAX_SUGGESTIONS = 3


def get_class_names(model: object, class_count: int) -> list[str]:
    """Return the class names of a loaded classifier.

    Args:
        model: A classifier from `load_classifier`.
        class_count: The number of its outputs.

    Returns:
        The names in its config. Without those, ImageNet's for 1,000 classes, or else the indices.
    """
    network = getattr(model, "network", None)
    id2label = getattr(getattr(network, "config", None), "id2label", None)
    if id2label and id2label[0] != "LABEL_0":  # transformers' placeholder
        return [id2label[index] for index in range(class_count)]
    timm_names = getattr(network, "pretrained_cfg", {}).get("label_names")
    if timm_names:
        return list(timm_names)
    if class_count == IMAGENET_CLASS_COUNT:
        return get_imagenet_classes()
    return [str(index) for index in range(class_count)]


def list_class_names(names: ClassNames) -> list[str]:
    """Return the class names in the order of the model's outputs.

    Args:
        names: A sequence of names, a mapping from name to index such as `class_to_idx`, or one
            from index to name such as `id2label`, whose keys may be strings as in JSON.

    Returns:
        The name of each index from 0 to n − 1.

    Raises:
        TypeError: If `names` is a string or a set, which gives no index for a name.
        ValueError: If a mapping's indices are not 0 to n − 1, each once.
    """
    names_by_index = _index_names(names)
    if sorted(names_by_index) != list(range(len(names_by_index))):
        raise ValueError(
            f"class_names must have the indices 0 to {len(names_by_index) - 1}, "
            f"got {reprlib.repr(sorted(names_by_index))}."
        )
    return [names_by_index[index] for index in range(len(names_by_index))]


def _index_names(names: ClassNames) -> dict[int, str]:
    is_unordered = isinstance(names, Set) and not isinstance(names, MappingView)
    if is_unordered or isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise TypeError(
            "class_names must be a list in the order of the model's outputs, or a mapping between "
            f"names and indices, got the {type(names).__name__} {reprlib.repr(names)}."
        )
    get_items = getattr(names, "items", None)  # of a mapping, or a pandas series
    if get_items is None:
        return dict(enumerate(map(str, names)))
    pairs = list(get_items())
    swapped_pairs = [(index, name) for name, index in pairs]
    # Integers take precedence over numeric strings, which may be the names of digit classes.
    for is_index in _is_integer, _is_index:
        for candidates in pairs, swapped_pairs:
            if all(is_index(index) for index, _ in candidates):
                names_by_index = {int(index): str(name) for index, name in candidates}
                if len(names_by_index) < len(pairs):
                    raise ValueError(f"class_names repeats an index: {reprlib.repr(names)}.")
                return names_by_index
    raise TypeError(
        f"class_names must map names to indices or indices to names, got {reprlib.repr(names)}."
    )


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral)


def _is_index(value: object) -> bool:
    return _is_integer(value) or str(value).strip().removeprefix("-").isdecimal()


def find_label(label: int | str, names: ClassNames) -> int:
    """Return the index of a class.

    Args:
        label: An index, or a name in any case and with _ for a space. A name like "cup, teacup"
            matches each of its parts, and ImageNet's match their synonyms and wnid.
        names: The class names, in any form that `list_class_names` takes, except that a mapping
            may leave indices out.

    Returns:
        The index of the one class that `label` matches.

    Raises:
        TypeError: If `names` gives no index for a name.
        ValueError: If `label` matches no class, or several.
    """
    names_by_index = dict(sorted(_index_names(names).items()))
    if not names_by_index:
        raise ValueError("class_names must have at least one name, got none.")
    if _is_index(label):
        if int(label) not in names_by_index:
            bounds = f"{min(names_by_index)} to {max(names_by_index)}"
            raise ValueError(f"label {label} isn't among the model's class indices, {bounds}.")
        return int(label)

    query = _normalize_name(str(label))
    aliases = {
        index: {_normalize_name(alias) for alias in [name, *name.split(",")]}
        for index, name in names_by_index.items()
    }
    if not any(query in class_aliases for class_aliases in aliases.values()):
        synonyms = _get_imagenet_synonyms(list(names_by_index.values()))
        for class_aliases, class_synonyms in zip(aliases.values(), synonyms, strict=False):
            class_aliases.update(class_synonyms)
    matches = [index for index, class_aliases in aliases.items() if query in class_aliases]
    if len(matches) > 1:
        choices = " or ".join(f"{index} ({names_by_index[index]})" for index in matches)
        raise ValueError(f"label {label!r} matches several classes: pass an index, {choices}.")
    if not matches:
        hint = _format_suggestions(query, sorted(set().union(*aliases.values())))
        raise ValueError(f"label must name a class, but the model has no class {label!r}.{hint}")
    return matches[0]


def _normalize_name(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def _format_suggestions(query: str, names: Sequence[str]) -> str:
    """Return a sentence with the `names` most similar to `query`, or "" if none is similar."""
    word_matches = [name for name in names if query in name.split()]
    similar_names = word_matches + difflib.get_close_matches(query, names)
    suggestions = list(dict.fromkeys(similar_names))[:MAX_SUGGESTIONS]
    if not suggestions:
        return ""
    return f" Did you mean {' or '.join(map(repr, suggestions))}?"


def _get_imagenet_synonyms(names: Sequence[str]) -> list[set[str]]:
    """Return each class's wnid and synonyms if `names` are ImageNet's, and otherwise []."""
    from timm.data import ImageNetInfo

    if len(names) != IMAGENET_CLASS_COUNT or not names[0].startswith("tench"):
        return []
    info = ImageNetInfo()
    descriptions = info.label_descriptions(detailed=True)
    synonyms = []
    for wnid, description, name in zip(
        info.label_names(), descriptions, get_imagenet_classes(), strict=True
    ):
        lemmas = description.split(": ")[0].split(",")
        synonyms.append({_normalize_name(alias) for alias in [wnid, name, *lemmas]})
    return synonyms


def get_imagenet_classes() -> list[str]:
    """Return the names of the ImageNet-1k classes that CLIP is prompted with.

    Returns:
        A new list of 1,000 names, in the order of an ImageNet classifier's outputs.
    """
    from open_clip import IMAGENET_CLASSNAMES

    return list(IMAGENET_CLASSNAMES)
