from engine_pins import assert_kvloom_fits


def test_kvloom_and_its_extras_move_none_of_sglangs_pins():
    assert_kvloom_fits("sglang", pinned=["numba", "torch", "transformers"])
