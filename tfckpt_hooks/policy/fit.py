"""Judges how a checkpoint fits a model, from the names, shapes and dtypes in both."""

from __future__ import annotations

import collections
import re
from typing import Callable, Collection, Iterable, Iterator, Mapping, NamedTuple

from tfckpt_hooks.policy.units import some_of

_NUMBER = re.compile("([0-9]+)")
_IN_A_LAYER = re.compile("(block|layer)_?[0-9]")
_BLOCK = re.compile("block_?[0-9]+")
_MOST_BY_NAME = 50
_MOST_PATTERNS = 1000
_OLDER_NORMS = ("layer_norm", "final_layer_norm")


class Variable(NamedTuple):
    """A variable of a model or a checkpoint. A partitioned one counts once, with its full shape."""

    shape: tuple[int, ...] | None  # None fits any.
    dtype: str
    is_weight: bool = True  # Not the step, or an optimizer's state.
    is_trainable: bool = True


class WarmStart(NamedTuple):
    """What a model takes from one checkpoint."""

    path: str
    stored: Mapping[str, Variable]
    loads: Mapping[str, str]  # The stored name for each of the model's.
    # False for a name that the user's filter or map leaves out.
    is_wanted: Callable[[str], bool]


class Twins(NamedTuple):
    """One weight's two names, and the word in which each differs from the other."""

    fresh: str
    unused: str
    fresh_word: str
    unused_word: str


class Fit(NamedTuple):
    summary: str
    warnings: list[str]
    mistake: str | None


def judge(
    model: Mapping[str, Variable], start: WarmStart, loaded_elsewhere: Collection[str] = ()
) -> Fit:
    """Tells what is loaded, what is left over on each side, and whether that is plainly wrong."""
    path, stored, loads, is_wanted = start
    trainable = {name for name, one in model.items() if one.is_weight and one.is_trainable}
    fresh = trainable.difference(loads, loaded_elsewhere)
    unused = {name for name, one in stored.items() if one.is_weight}.difference(loads.values())
    loaded = len(trainable.intersection(loads))
    summary = f"Warm start from {path}: loaded {loaded} of {len(trainable)} trainable weights."
    warnings = [
        f"{len(names)} of the {whose} weights are left {how}: {by_pattern(names)}."
        for names, whose, how in [(fresh, "model's", "fresh"), (unused, "checkpoint's", "unused")]
        if names
    ]
    missed = set(filter(is_wanted, fresh))
    twins = find_twins(model, stored, missed, set(filter(is_wanted, unused)))
    mistake = None
    if not any(model[name].is_weight for name in loads if name in model):
        mistake = (
            f"The warm start from {path} matches none of the model's weights. Check the path, the "
            "model's scopes, and any filter or map of names."
        )
    elif twins:
        mistake = f"The warm start from {path} would leave weights fresh. {describe_twins(twins)}"
    return Fit(summary, warnings, mistake)


def find_twins(
    model: Mapping[str, Variable],
    stored: Mapping[str, Variable],
    fresh: Collection[str],
    unused: Collection[str],
) -> list[Twins]:
    """Pairs weights of one shape whose names differ in one word, which only one side has there.

    So a deeper encoder is no twin of a shallower decoder. Only layers and norms count, because a
    new head often has the old one's shape, and is given another name so as to start fresh.
    """
    others = {key: (name, word) for name, key, word in _unshared_words(unused, stored, model)}
    pairs = (
        Twins(name, others[key][0], word, others[key][1])
        for name, key, word in _unshared_words(fresh, model, stored)
        if key in others
    )
    twins = [
        pair
        for pair in pairs
        if _IN_A_LAYER.search(pair.fresh) or all("norm" in word for word in pair[2:])
    ]
    return twins or _find_moved(model, stored, fresh, unused)


def _find_moved(
    model: Mapping[str, Variable],
    stored: Mapping[str, Variable],
    fresh: Collection[str],
    unused: Collection[str],
) -> list[Twins]:
    """Pairs embeddings, and layers' weights that have moved within their block or out of it."""

    def role(name: str, variable: Variable) -> object:
        words = name.split("/")
        if words[-1] == "embedding":
            return variable.shape
        return (words[0], *words[-2:], variable.shape) if _IN_A_LAYER.search(name) else name

    def block(name: str) -> str:
        return "".join(_BLOCK.findall(name))

    others: dict[object, dict[str, str]] = collections.defaultdict(dict)
    for name in sorted(unused):
        others[role(name, stored[name])].setdefault(block(name), name)
    twins = []
    for name in sorted(fresh):
        alike = others[role(name, model[name])]
        blocks = [block(name), ""] if block(name) else list(alike)
        twins += [Twins(name, alike[one], "", "") for one in blocks if one in alike][:1]
    return twins


def describe_twins(twins: Collection[Twins]) -> str:
    """Names both spellings, and the remedy."""
    bindings = sorted({binding for pair in twins for binding in _bindings_for(pair)})
    remedy = (
        f"Select the checkpoint's names with these gin bindings: {'; '.join(bindings)}."
        if bindings
        else "Build the model as the checkpoint's was built, or map the names."
    )
    return (
        f"The model has {by_pattern(pair.fresh for pair in twins)}, which the checkpoint spells "
        f"{by_pattern({pair.unused for pair in twins})}. {remedy}"
    )


def differences(
    model: Mapping[str, Variable], stored: Mapping[str, Variable], loads: Mapping[str, str]
) -> list[str]:
    """Returns a sentence for each reason why one of `loads` would fail."""
    found = collections.defaultdict(list)
    for name, source in sorted(loads.items()):
        if source not in stored:
            found["Key {} not found in checkpoint."].append(source)
            continue
        ours, theirs = model[name], stored[source]
        for wanted, held in [(ours.shape, theirs.shape), (ours.dtype, theirs.dtype)]:
            if wanted not in (None, held):
                found[f"{{}} is {wanted} in the model but {held} in the checkpoint."].append(name)
    if sum(map(len, found.values())) > _MOST_BY_NAME:
        return [text.format(by_pattern(names)) for text, names in found.items()]
    return [text.format(name) for text, names in found.items() for name in names]


def by_pattern(names: Iterable[str]) -> str:
    """Lists names, with those that differ only in their numbers as one, such as `layer_*/w (3)`."""
    groups = collections.defaultdict(list)
    for parts in map(_NUMBER.split, sorted(names)):
        groups[tuple(parts[::2])].append(parts)
    patterns = [
        "".join(same[0] if len(set(same)) == 1 else "*" for same in zip(*group))
        + (f" ({len(group)})" if len(group) > 1 else "")
        for group in groups.values()
    ]
    return some_of(patterns, _MOST_PATTERNS)


def _unshared_words(
    names: Iterable[str], own: Mapping[str, Variable], other: Iterable[str]
) -> Iterator[tuple[str, object, str]]:
    """Yields a name, all that a twin must share with it, and its first word that `other` lacks."""
    paths = [tuple(name.split("/")) for name in other]
    scopes = {path[: depth + 1] for path in paths for depth in range(len(path))}
    for name in sorted(names):
        words = tuple(name.split("/"))
        for depth, word in enumerate(words):
            if words[: depth + 1] not in scopes:
                yield name, (words[:depth], words[depth + 1 :], own[name].shape), word
                break


def _bindings_for(twins: Twins) -> list[str]:
    """Returns the gin bindings that select the checkpoint's spelling.

    They are scoped as an operative config's are, which would win over unscoped ones.
    """
    stack = twins.fresh.partition("/")[0]
    scope = f"{stack}/" if stack in ("encoder", "decoder") else ""
    if twins.fresh_word == "rms_norm" and twins.unused_word in _OLDER_NORMS:
        bindings = ["LayerStack.norm_epsilon = 1e-6", "LayerStack.dropout_rate = %dropout_rate"]
    elif twins.unused_word == "rms_norm" and twins.fresh_word in _OLDER_NORMS:
        bindings = ["LayerStack.norm_epsilon = None", "LayerStack.dropout_rate = None"]
    else:
        bindings = []
    return [scope + binding for binding in bindings]
