"""Which warm starts are mistakes, and how differences are told."""

import re

import pytest

from tfckpt_hooks.policy.fit import Variable, WarmStart, by_pattern, differences, judge

VECTOR, MATRIX = Variable((4,), "float32"), Variable((4, 8), "float32")
STATE = VECTOR._replace(is_weight=False)
HEAD = {"decoder/logits/kernel": MATRIX}


def t5(encoder=2, decoder=2, older=(), inputs=("wi",), slot="_slot_v"):
    model = {"global_step": STATE, "shared/embedding": MATRIX}
    for stack, depth in [("encoder", encoder), ("decoder", decoder)]:
        norm, last = ("layer_norm", "final_layer_norm") if stack in older else ["rms_norm"] * 2
        model[f"{stack}/{last}/scale"] = VECTOR
        for block in (f"{stack}/block_{number:03}" for number in range(depth)):
            model[f"{block}/layer_000/{norm}/scale"] = VECTOR
            model[f"{block}/layer_000/SelfAttention/q"] = MATRIX
            model[f"{block}/layer_000/SelfAttention/q{slot}"] = STATE
            model.update({f"{block}/layer_001/Dense/{name}/kernel": MATRIX for name in inputs})
    return model


def renamed(model, old, new):
    return {re.sub(old, new, name): variable for name, variable in model.items()}


def verdict(model, stored, pattern=""):
    def is_wanted(name):
        return bool(re.search(pattern, name))

    loads = {name: name for name in model if name in stored and is_wanted(name)}
    return judge(model, WarmStart("ckpt", stored, loads, is_wanted))


OLDER = t5(older=("encoder", "decoder"))
FROZEN = {name: one._replace(is_trainable=False) for name, one in t5().items()}
LEGITIMATE = {
    "more layers": (t5(3, 3), t5()),
    "fewer layers": (t5(1, 1), t5()),
    "a layer moves to the encoder": (t5(3, 2), t5(2, 3)),
    "untied logits": ({**t5(), **HEAD}, t5()),
    "tied logits": (t5(), {**t5(), **HEAD}),
    "a new head of the old one's shape": (
        {**t5(), "decoder/mood/kernel": MATRIX},
        {**t5(), **HEAD},
    ),
    "a new head on a frozen body": ({**FROZEN, **HEAD}, t5()),
    "an adapter": ({**t5(), "encoder/block_000/layer_001/Adapter/wi/kernel": MATRIX}, t5()),
    "another kind of layer": (
        {**t5(inputs=()), "encoder/block_000/layer_001/Moe/wi/kernel": VECTOR},
        t5(),
    ),
    "norms that a filter leaves out": (t5(), OLDER, "Attention|Dense"),
    "norms left out by the model's name": (t5(), OLDER, "^(?!.*rms_norm)"),
    "norms left out by the checkpoint's name": (t5(), OLDER, "^(?!.*layer_norm)"),
    "experts in one block, and one more block": (
        {**renamed(t5(3), "encoder/block_000/layer_001/Dense/wi/kernel", "encoder/block_000/moe")},
        t5(),
    ),
}
MISTAKES = {
    "older norms": (t5(), OLDER, "", "encoder/LayerStack.norm_epsilon = 1e-6"),
    "newer norms": (OLDER, t5(), "", "decoder/LayerStack.dropout_rate = None"),
    "norms of one stack": (t5(older=["encoder"]), OLDER, "", "bindings: decoder/[^;]*;[^;]*$"),
    "norms and more layers": (t5(3, 3), OLDER, "", "layer_norm"),
    "norms that a filter lets in": (t5(), OLDER, "^encoder", "bindings: encoder/[^;]*;[^;]*$"),
    "last norms alone": (t5(0, 0), t5(0, 0, ["encoder"]), "", "spells encoder/final_layer_norm"),
    "a gated layer": (t5(inputs=("wi_0", "wi_1")), t5(), "", r"wi_\*/kernel \(4\).*Build the"),
    "a renamed stack": (renamed(t5(), "^encoder", "enc"), t5(), "", "spells encoder/"),
    "a scope around all": (renamed(t5(), "^(?!global)", "student/"), t5(), "", "matches none"),
    "a typo beside the step": (t5(), t5(), "encodr|global_step", "matches none"),
    "no blocks": (renamed(t5(1, 1), "block_000/", ""), t5(1, 1), "", "spells decoder/block_000"),
    "blocks": (t5(1, 1), renamed(t5(1, 1), "block_000/", ""), "", "spells decoder/layer_0"),
    "an inserted layer": (
        {**renamed(t5(), "layer_001", "layer_002"), "encoder/block_000/layer_001/Conv/w": VECTOR},
        t5(1, 0),
        "",
        "spells encoder/block_000/layer_001/Dense",
    ),
    "an embedding of its own": (renamed(t5(), "shared", "encoder"), t5(), "", "spells shared/"),
    "a filter with a typo": (t5(), t5(), "encodr", "matches none"),
}


@pytest.mark.parametrize("case", LEGITIMATE.values(), ids=LEGITIMATE)
def test_what_people_do_on_purpose_is_no_mistake(case):
    assert verdict(*case).mistake is None


@pytest.mark.parametrize("case", MISTAKES.values(), ids=MISTAKES)
def test_a_plain_mistake_is_named_with_its_remedy(case):
    assert re.search(case[-1], verdict(*case[:-1]).mistake)


def test_another_optimizer_is_not_even_warned_of():
    summary = "Warm start from ckpt: loaded 15 of 15 trainable weights."
    assert verdict(t5(slot="/adam_m"), t5()) == (summary, [], None)


def test_what_is_left_over_is_counted_and_grouped():
    summary, (fresh, unused), _ = verdict(t5(4, 2), {**t5(), **HEAD})
    assert "loaded 15 of 21" in summary
    assert fresh.startswith("6 of the model's weights are left fresh: encoder/block_*/layer_000/")
    assert fresh.count("(2)") == 3
    assert unused == "1 of the checkpoint's weights are left unused: decoder/logits/kernel."


def test_a_weight_from_another_checkpoint_is_not_fresh():
    start = WarmStart("ckpt", {"a": VECTOR}, {"a": "a"}, bool)
    assert judge({"a": VECTOR, "b": VECTOR}, start, ["b"]).warnings == []


def test_only_numbers_that_vary_become_a_pattern():
    assert by_pattern(["l1/w0", "l2/w0", "l3/b", "{x}"]) == "l*/w0 (2), l3/b, {x}"


def test_hundreds_of_differences_are_all_told_in_a_few_lines():
    stored = t5(100, 100)
    model = renamed(stored, "SelfAttention", "Local")
    model.update({n: Variable((9,), "bfloat16") for n in stored if n.endswith("scale")})
    found = differences(model, stored, {name: name for name in model})
    told = re.findall(r"(?:scale|/q_slot_v|/q)(?: \((\d+)\))?", " ".join(found))
    assert len(found) == 3
    assert sum(int(count or 1) for count in told) == 400 + 2 * 202
