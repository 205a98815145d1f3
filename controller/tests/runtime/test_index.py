from midplan.kube import Key
from midplan.runtime import Change
from midplan.runtime.index import Index


class Feed:
    def on_change(self, handler):
        self.tell = handler


def test_an_object_is_found_only_under_its_latest_values():
    feed, key = Feed(), Key("ns", "a")
    index = Index(feed, str.split)
    feed.tell(Change(key, None, "x y y"))
    feed.tell(Change(key, "x y y", "y z"))
    assert [index.get(value) for value in "xyz"] == [[], ["y z"], ["y z"]]
    feed.tell(Change(key, "a last state that was never cached", None))
    assert [index.get(value) for value in "xyz"] == [[], [], []]
