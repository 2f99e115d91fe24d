"""A card's faults end in an exception that names the rank, and messages that prove nothing are dropped."""

from support.launch import HIDE_DEATH, assert_finished, run_program


def test_garbage_wrong_tokens_and_wrong_proofs_are_dropped(card):
    assert_finished(run_program("ofi_faults", 2, "unproven", **card))


def test_a_malformed_message_of_a_known_peer_ends_the_connection_unapplied(card):
    assert_finished(run_program("ofi_faults", 5, "malformed", **card))


def test_a_broken_link_fails_writes_reads_and_messages_for_good(card):
    assert_finished(run_program("ofi_faults", 4, "broken", **card))


def test_a_message_that_is_lost_without_a_word_is_found_out(card):
    assert_finished(run_program("ofi_faults", 2, "lost_message", **card))


def test_a_message_that_hundreds_overtake_is_still_applied_first(card):
    assert_finished(run_program("ofi_faults", 2, "late_message", **card))


def test_a_dead_peer_is_named(card):
    assert "rank 1 was named" in run_program("ofi_faults", 2, "death", around_rank=HIDE_DEATH, **card).output


def test_a_wait_for_a_lock_names_a_dead_holder_that_it_has_never_met(card):
    outcome = run_program("ofi_faults", 6, "unknown_holder", around_rank=HIDE_DEATH, OSC_RDMA_TIMEOUT="1", **card)
    assert "the holder was named" in outcome.output
