from gridinv.physics.switching import plausible_states
from gridinv.physics.topology import state_name
from tests.toy import toy_grid


def test_one_tie_gives_a_loop_and_a_transfer():
    grid = toy_grid()
    names = [state_name(grid, state) for state in plausible_states(grid)]
    assert names == ["normal", "4-6 closed", "4-6 closed, 2-3 open"]
