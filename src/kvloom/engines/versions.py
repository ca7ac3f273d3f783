"""The engines' versions that kvloom is tested with."""

TESTED = {"vllm": ("0.32.0", "0.35.0", "0.36.0"), "sglang": ("1.0.1",), "transformers": ("5.19 to 5.x",)}


def is_tested(package: str, version: str) -> bool:
    if package == "transformers":
        major, minor, *_ = (*version.split("."), "")
        return major == "5" and minor.isdecimal() and int(minor) >= 19
    return version.partition("+")[0] in TESTED[package]
