"""A Hypothesis strategy that generates corrupt input."""

from hypothesis import strategies as st


@st.composite
def corrupt_bytes(draw, content, alphabet=None):
    """Return `content` after 1 to 3 replacements, insertions or deletions, possibly truncated.

    The new bytes are elements of `alphabet`, or up to 2 arbitrary bytes if it is None.
    """
    content = bytearray(content)
    replacements = st.sampled_from(alphabet) if alphabet else st.binary(max_size=2)
    for _ in range(draw(st.integers(1, 3))):
        index = draw(st.integers(0, min(200, len(content))) | st.integers(0, len(content)))
        replacement = draw(replacements)
        removed_length = draw(st.sampled_from([len(replacement), len(replacement), 0, 5]))
        content[index : index + removed_length] = replacement
    return bytes(content[: draw(st.sampled_from([None] * 9 + [index]))])
