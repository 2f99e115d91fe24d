"""Only those who know the secret get in, and the others don't disturb the job."""

from support.launch import assert_finished, run_program


def play(scenario):
    assert_finished(run_program("tcp_strangers", 2, scenario, OSC_RDMA_TRANSPORTS="tcp"))


def test_wrong_proofs_replays_and_garbage_are_dropped_unread():
    play("unproven")


def test_silent_connections_are_dropped_and_keep_nobody_out():
    play("silent")


def test_an_origin_that_is_dropped_calls_again():
    play("crowd")


def test_the_secret_is_never_on_the_wire():
    play("eavesdropper")


def test_an_origin_sends_nothing_to_a_target_without_the_secret():
    play("impostor")
