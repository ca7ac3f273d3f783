from engine_pins import assert_kvloom_fits


def test_kvloom_and_its_extras_move_none_of_the_pins_of_vllms_cuda_wheel():
    assert_kvloom_fits("vllm", pinned=["numba", "torch", "transformers"])
