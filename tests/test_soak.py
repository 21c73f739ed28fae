"""A short soak of each tiny model. `make soak` runs the long one."""

import sys

import pytest
import soak


# The default way to speculate goes by the clock, and on a busy machine might make no guess.
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the server's memory from /proc")
@pytest.mark.parametrize(("model", "method"), [("transformer", "ngram"), ("hybrid", "mtp")])
def test_in_a_cramped_and_speculating_server_each_reply_equals_the_same_alone(model, method, tmp_path):
    assert soak.soak(*soak.parse([model, "--requests", "300", "--speculate", method]), tmp_path) == []
