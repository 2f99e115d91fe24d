"""Handles and error handlers, where they need a job of their own."""

from support.launch import LAUNCHER, assert_finished, run_program, run_python


def test_a_fatal_handler_of_the_communicator_ends_a_failed_creation_with_its_cause():
    code = """if True:
        from mpi4py import MPI
        MPI.COMM_WORLD.Set_errhandler(MPI.ERRORS_ARE_FATAL)
        try:
            MPI.Win.Allocate(-8, comm=MPI.COMM_WORLD)
        except MPI.Exception:
            print("went" + " on")
    """
    outcome = run_python(1, *LAUNCHER, "-c", code)
    assert outcome.status != 0
    assert "the size -8 is negative" in outcome.output
    assert "went on" not in outcome.output


def test_the_launcher_warns_when_a_window_is_prepared_for_ctypes():
    code = """if True:
        from mpi4py import MPI
        win = MPI.Win.Allocate(8)
        assert MPI._handleof(MPI.COMM_SELF) == MPI.COMM_SELF.handle and MPI._addressof(MPI.WIN_NULL)
        MPI._handleof(win)
        MPI._addressof(win)
        win.handle  # and the program ends without freeing the stand-in
    """
    outcome = run_python(1, *LAUNCHER, "-c", code)
    assert outcome.status == 0
    assert [line.partition(":")[0] for line in outcome.reports("<string>:")] == ["5", "6", "7"]
    assert outcome.output.count("osc_rdma_native=true") == 3


def test_the_stand_in_and_datatypes_need_no_predefined_communicator():
    assert_finished(run_program("session_stand_in", 2, runner=()))
