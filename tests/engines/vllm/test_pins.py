from engine_pins import assert_kvloom_fits


def test_kvloom_and_its_extras_move_none_of_vllms_pins():
    # The test build has vLLM's common requirements. tests/dry_gpu checks the released wheel, which also pins torch.
    assert_kvloom_fits("vllm", pinned=["numba"])
