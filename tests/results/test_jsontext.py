import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commtune.results.jsontext import JsonText

text = st.text('ab"\\{}[],: \né', max_size=5)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
    max_leaves=6,
)
LAYOUTS = [{"indent": 2}, {"indent": 4}, {"indent": "\t"}, {}, {"separators": (",", ":")}]


@given(st.lists(values, max_size=3), values, text, st.sampled_from(LAYOUTS), st.booleans())
def test_edits_give_what_the_files_own_formatter_would(items, value, key, layout, crlf):
    def dump(document):
        return json.dumps(document, **layout).replace("\n", "\r\n" if crlf else "\n")

    document = {"list": [*items, 0], "object": {"first": 1}}
    edited = JsonText(dump(document))

    edited.append(("list",), value)
    document["list"].append(value)
    edited.set(("object", key), value)
    document["object"][key] = value
    assert edited.text == dump(document)

    while document["list"]:
        index = len(document["list"]) // 3
        edited.remove(("list", index))
        del document["list"][index]
        assert edited.text == dump(document)

    edited.append(("list",), value)
    assert edited.text == dump(document | {"list": [value]})


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('{"a": [\n  {"x": 1}\n]}', '{"a": [\n  {"x": 1},\n  {"y": 2}\n]}'),
        ('{\n "a": [{"x": 1}]\n}', '{\n "a": [{"x": 1}, {"y": 2}]\n}'),
        ('{"a": [{\n  "x": 1\n}]}', '{"a": [{\n  "x": 1\n}, {\n  "y": 2\n}]}'),
        ('{"a": [0], "a" : [ 1.50 ]}', '{"a": [0], "a" : [ 1.50, {"y": 2} ]}'),
    ],
)
def test_a_new_entry_is_laid_out_like_its_neighbour(before, after):
    edited = JsonText(before)
    edited.append(("a",), {"y": 2})
    assert edited.text == after
