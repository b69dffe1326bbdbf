"""Strategies that several tests draw their input from."""

from hypothesis import strategies as st

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


def strung_from(*pieces, most=8):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)
