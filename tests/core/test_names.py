from vlmconv import Bare, Drop, Names, Split

NAMES = Names("tower.layers.{block}", "v.blk.{block}", {"qkv": Split("q", "k", "v"), "fc": "up", "g": Bare("g.weight")})
NAMES |= Names("tower", "v", {"head": Drop(), "mlp.0": "first"})


def test_rules():
    assert NAMES.match("tower.layers.12.fc.bias").targets == ("v.blk.12.up.bias",)
    assert NAMES.match("tower.layers.0.qkv.weight").targets == tuple(f"v.blk.0.{part}.weight" for part in "qkv")
    assert NAMES.match("tower.layers.3.g").targets == ("v.blk.3.g.weight",)
    assert NAMES.match("tower.head.probe.3").targets == ()
    assert list(NAMES.sources("v.blk.7.k.bias")) == ["tower.layers.7.qkv.bias"]


def test_names_match_whole():
    for name in (
        "tower.layers.1.fc2.weight",
        "tower.layers.1.fc.weight.scale",
        "tower.layers.x.fc.weight",
        "tower.layers.{block}.fc.weight",
        "tower.header.weight",
        "tower.mlp.1.weight",
        "my.tower.layers.1.g",
    ):
        assert NAMES.match(name) is None, name


def test_the_right_table_wins():
    assert (NAMES | Names("tower", "v", {"mlp.0": "other"})).match("tower.mlp.0.bias").targets == ("v.other.bias",)
