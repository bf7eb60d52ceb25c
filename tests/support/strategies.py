from helpers import VERSIONS, small
from hypothesis import strategies as st


@st.composite
def models(draw):
    """Irregular sizes, down to one."""
    head = draw(st.integers(1, 9))
    return small(
        draw(st.sampled_from(VERSIONS)),
        layers=draw(st.sampled_from([1, 2, 3, 7])),
        width=draw(st.integers(3, 37)),
        vocab=draw(st.integers(2, 67)),
        head=head,
        att=head * draw(st.integers(1, 5)),
        ffn=draw(st.integers(1, 45)),
        ranks=draw(st.tuples(*[st.integers(1, 7)] * 4)),
        seed=draw(st.integers(0, 1000)),
    )


def split_tokens():
    return st.lists(st.lists(st.integers(0, 1000), min_size=1, max_size=6), min_size=1, max_size=4)
