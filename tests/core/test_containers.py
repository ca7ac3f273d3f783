import sys

from kvloom.core.containers import MAX_INTERNED_NAMES, ShardedDict, intern_name


def test_a_sharded_dict_may_change_while_it_is_iterated():
    squares = ShardedDict()
    squares.update((number, number**2) for number in range(2000))
    seen = []
    for number in squares:
        seen.append(number)
        if number % 2:
            del squares[number]
        squares[-1] = 1
    assert sorted(set(seen) - {-1}) == [*range(2000)]
    assert (len(squares), squares[4], squares.get(5), 5 in squares) == (1001, 16, None, False)


def test_equal_names_share_one_string_which_is_let_go_in_the_end():
    name = "tenant".upper()
    num_references = sys.getrefcount(name)
    assert intern_name(name) is intern_name("tenant".upper()) is name
    assert sys.getrefcount(name) > num_references
    for number in range(MAX_INTERNED_NAMES):
        intern_name(f"tenant {number}")
    assert sys.getrefcount(name) == num_references
