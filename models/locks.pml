/* The window locks of _core/sync/locks.pyx and _memory/lock_protocol.pyx: three processes lock two targets.
 * `make model` checks it.
 *
 * Each fetch-and-add is one step. A loop that polls is a guard, which under weak fairness may miss a lock word that is
 * free only now and then, as a poller may. Not modelled: counts that wrap, and a release that is still on its way.
 *
 * -DHOSTS=0, 1 or 2   no host locks; both targets behind one host lock; a host lock each
 * -DP0= -DP1= -DP2=   what each process may do, again and again: a sum of the programs below
 * -DANY_TIME          a waiter may pass others, or be interrupted, at any time. This checks exclusion, and that
 *                     nothing is left behind. Otherwise waiters pass only when no process can move: the rounds of
 *                     `may_pass` have outgrown every hold. That checks for deadlock, and with -DWATCHED=n under weak
 *                     fairness, that process n does not starve.
 * -DNO_HOST_LOCK, -DNO_PASSING, -DNO_YIELDING, -DNO_DEPARTURE   mutations, each of which a check must catch
 */

#define SHARED     1   /* a shared lock on either target */
#define EXCLUSIVE  2   /* an exclusive lock on either target */
#define ALL        4   /* Lock_all */
#define NESTED     8   /* any lock on target 0, and within it any on target 1 */
#define READ_BOTH  16  /* a shared lock on target 0, and within it one on target 1 */
#define BACKWARDS  32  /* a shared lock on target 1, and within it an exclusive one on target 0 */

#define PROCESSES 3
#define LOCK_WORDS (2 + HOSTS)  /* the targets' locks, and then the host locks */
#define HOST_LOCK_OF(target) (2 + (target) % HOSTS)

#define READER      0
#define WRITER      1
#define HOST_WRITER 2
#define SIDE(role)  (role != READER)

typedef LockWord {
    byte holders[2];  /* these two are `state`, by side */
    byte marks[2];
    byte queued[2]    /* arrivals less departures */
}
LockWord lock_words[LOCK_WORDS];

typedef Place {
    byte lock_word, role;
    bool held, marked, queued;
    byte ahead[2]  /* the ticket less departures, until that reaches zero */
}
Place places[2 * PROCESSES];  /* of the request that each process is making: never more than two */

bool passing[PROCESSES];     /* it is in the second half of a round */
bool deferring[PROCESSES];   /* it waits for its turn */
byte readers[2], writers[2]; /* who is inside, by target */

#define PLACE places[2 * _pid + i]
#define LOCK_WORD  lock_words[PLACE.lock_word]
#define AFTER_READERS (PLACE.role != READER)
#define AFTER_WRITERS (PLACE.role != HOST_WRITER)
#define IS_FREE  (!(AFTER_READERS && LOCK_WORD.holders[0]) && !(AFTER_WRITERS && LOCK_WORD.holders[1]))
#define HAS_TURN (!PLACE.ahead[0] && !PLACE.ahead[1])
#ifdef NO_YIELDING
#define MUST_YIELD false
#else
#define MUST_YIELD (!PLACE.queued && (AFTER_READERS && LOCK_WORD.marks[0] || AFTER_WRITERS && LOCK_WORD.marks[1]))
#endif
#ifdef ANY_TIME
#define MAY_PASS true
#define INTERRUPT :: true -> interrupted = true
#else
#define MAY_PASS passing[_pid]
#define INTERRUPT
#endif
#define EACH_PLACE(step) do :: d_step { i < count -> step; i++ } :: d_step { i == count -> i = 0 }; break od

byte other;  /* a loop's index, zero between steps */

inline add_lock_word(which, how) {
    places[2 * _pid + count].lock_word = which;
    places[2 * _pid + count].role = how;
    count++
}

inline keep(holding, waiting) {
    LOCK_WORD.holders[SIDE(PLACE.role)] = LOCK_WORD.holders[SIDE(PLACE.role)] + holding - PLACE.held;
    LOCK_WORD.marks[SIDE(PLACE.role)] = LOCK_WORD.marks[SIDE(PLACE.role)] + waiting - PLACE.marked;
    PLACE.held = holding;
    PLACE.marked = waiting
}

inline try_lock_word() {
    taken = taken && IS_FREE && !MUST_YIELD;
    keep(1, PLACE.marked)
}

inline attempt() {
    taken = true;
    EACH_PLACE(try_lock_word());
    if
    :: taken
    :: else -> EACH_PLACE(keep(0, PLACE.marked))
    fi
}

inline draw_ticket() {
    PLACE.ahead[0] = (AFTER_READERS -> LOCK_WORD.queued[0] : 0);
    PLACE.ahead[1] = (AFTER_WRITERS -> LOCK_WORD.queued[1] : 0);
    LOCK_WORD.queued[SIDE(PLACE.role)]++;
    PLACE.queued = true;
    deferring[_pid] = true
}

inline stop_deferring() {
    PLACE.ahead[0] = 0;
    PLACE.ahead[1] = 0;
    deferring[_pid] = false;
    passing[_pid] = false
}

inline depart() {
    LOCK_WORD.queued[SIDE(PLACE.role)]--;
    PLACE.queued = false;
    for (other : 0 .. 2 * PROCESSES - 1) {
        if
        :: places[other].lock_word == PLACE.lock_word && places[other].ahead[SIDE(PLACE.role)] ->
            places[other].ahead[SIDE(PLACE.role)]--
        :: else
        fi
    };
    other = 0
}

inline wait() {
    do
    :: d_step { i < count && !interrupted -> keep(0, 1) };
        d_step { draw_ticket() };
        atomic {
            if
            :: HAS_TURN || IS_FREE && MAY_PASS
            INTERRUPT
            fi;
            stop_deferring();
            i++
        }
    :: d_step { i == count || interrupted -> i = 0 }; break
    od;
    do
    :: taken || interrupted -> break
    :: else ->
        do
        :: i < count ->
            atomic {
                if
                :: IS_FREE
                INTERRUPT
                fi;
                i++
            }
        :: d_step { i == count -> i = 0 }; break
        od;
        if
        :: interrupted
        :: else -> attempt()
        fi
    od;
    do
    :: atomic { i < count -> keep(PLACE.held, 0) };
        d_step {
            if
#ifdef NO_DEPARTURE
            :: PLACE.queued && interrupted -> PLACE.queued = false
            :: PLACE.queued && !interrupted -> depart()
#else
            :: PLACE.queued -> depart()
#endif
            :: else
            fi;
            i++
        }
    :: d_step { i == count -> i = 0 }; break
    od
}

/* A lock is one of these plus its target; or NONE. */
#define NONE 0
#define S    2
#define X    4
#define EVERY 6
#define KIND(lock)   (lock & 6)
#define TARGET(lock) (lock & 1)

inline list_lock_words(lock) {
    if
    :: KIND(lock) == S -> add_lock_word(TARGET(lock), READER)
    :: KIND(lock) == X -> add_lock_word(TARGET(lock), WRITER);
#if HOSTS && !defined(NO_HOST_LOCK)
        add_lock_word(HOST_LOCK_OF(TARGET(lock)), HOST_WRITER)
#endif
    :: KIND(lock) == EVERY ->
#if HOSTS == 0
        add_lock_word(0, READER); add_lock_word(1, READER)
#elif HOSTS == 1
        add_lock_word(2, READER)
#else
        add_lock_word(2, READER); add_lock_word(3, READER)
#endif
    fi
}

inline forget_lock_words() {
    for (other : 2 * _pid .. 2 * _pid + 1) {
        places[other].lock_word = 0;
        places[other].role = 0;
        places[other].held = false
    };
    other = 0;
    count = 0;
    taken = false;
    interrupted = false
}

inline count_inside(lock, change) {
    if
    :: KIND(lock) == S -> readers[TARGET(lock)] = readers[TARGET(lock)] + change
    :: KIND(lock) == X -> writers[TARGET(lock)] = writers[TARGET(lock)] + change
    :: KIND(lock) == EVERY -> readers[0] = readers[0] + change; readers[1] = readers[1] + change
    fi;
    assert(!writers[0] || writers[0] + readers[0] == 1);
    assert(!writers[1] || writers[1] + readers[1] == 1)
}

inline acquire(lock) {
    atomic { list_lock_words(lock) };
    attempt();
    if
    :: taken
    :: else -> wait()
    fi;
    atomic {
        if
        :: taken -> count_inside(lock, 1)
        :: else -> lock = NONE
        fi;
        forget_lock_words()
    }
}

/* The last lock word first, as an exclusive lock leaves the host lock first. */
inline release(lock) {
    if
    :: lock == NONE
    :: else ->
        d_step { count_inside(lock, -1); list_lock_words(lock); i = count };
        do
        :: d_step { i -> i--; LOCK_WORD.holders[SIDE(PLACE.role)]-- }
        :: d_step { !i -> forget_lock_words(); lock = NONE }; break
        od
    fi
}

#define PROGRAMS (_pid == 0 -> P0 : (_pid == 1 -> P1 : P2))
#define IS_CLEAR(d) (!(lock_words[d].holders[0] + lock_words[d].holders[1] + lock_words[d].marks[0] \
                       + lock_words[d].marks[1] + lock_words[d].queued[0] + lock_words[d].queued[1]))
byte finished;

active [PROCESSES] proctype Rank() {
    byte outer, inner, count, i;
    bool taken, interrupted;
    do
    :: atomic {
            if
            :: PROGRAMS & SHARED -> if :: outer = S :: outer = S + 1 fi
            :: PROGRAMS & EXCLUSIVE -> if :: outer = X :: outer = X + 1 fi
            :: PROGRAMS & ALL -> outer = EVERY
            :: PROGRAMS & NESTED -> if :: outer = S :: outer = X fi; if :: inner = S + 1 :: inner = X + 1 fi
            :: PROGRAMS & READ_BOTH -> outer = S; inner = S + 1
            :: PROGRAMS & BACKWARDS -> outer = S + 1; inner = X
            fi
        };
        acquire(outer);
        if
        :: inner != NONE -> acquire(inner); release(inner)
        :: else
        fi;
        release(outer);
#ifdef WATCHED
        if
        :: _pid == WATCHED -> progress: skip
        :: else
        fi
    :: _pid != WATCHED -> break
#else
    :: break
#endif
    od;
    atomic {
        finished++;
        for (other : 0 .. LOCK_WORDS - 1) { assert(finished < PROCESSES || IS_CLEAR(other)) };
        other = 0
    }
}

#if !defined(ANY_TIME) && !defined(NO_PASSING)
#define IS_DUE(process) (deferring[process] && !passing[process])

active proctype Clock() {
end:
    do
    :: timeout && (IS_DUE(0) || IS_DUE(1) || IS_DUE(2)) ->
        d_step { for (other : 0 .. PROCESSES - 1) { passing[other] = deferring[other] }; other = 0 }
    od
}
#endif
