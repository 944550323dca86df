import json

from hypothesis import given
from hypothesis import strategies as st

from tracemill.core.hashing import digest
from tracemill.core.json_schema import ordered

values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9).map(float) | st.floats(0, 1) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
)


def through_api_server(value):
    def number(text):
        return int(float(text)) if float(text).is_integer() else float(text)

    return json.loads(json.dumps(value, sort_keys=True), parse_float=number)


@given(values)
def test_a_digest_survives_the_api_server(value):
    assert digest(value) == digest(through_api_server(value))


def test_a_schemas_properties_come_in_required_order():
    schema = {"required": ["why", "answer"], "properties": {"why": {}, "note": {}, "answer": {}}}
    assert list(ordered(through_api_server(schema))["properties"]) == ["why", "answer", "note"]
