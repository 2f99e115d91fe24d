/* The accumulate lock of osc_rdma/_memory/accumulate_lock.pxd, and `lock_as` of remote_accumulate.pyx.
 * `make model` checks it.
 *
 * There are two stripes, with one element each. Two origins add to single elements, with an atomic that they announce.
 * Two holders add to either element or both, by a load and a later store. Each goes on as long as it likes.
 * No store may undo an update since its load, and whoever has begun must be able to finish when the others stop.
 * Every access to a shared word is one step, in one order for all, as the code's sequentially consistent atomics are.
 * A bounded spin may end at any time. Not modelled: starvation, and that two counts share a word.
 *
 * -DLINES=1 or 2        the origins share a line of announcements, or have one each
 * -DPATIENT=0, 1 or 2   so many holders never give up, as in `lock_as`
 * -DNO_LOOK, -DNO_SECOND_LOOK, -DFIRST_STRIPE_ONLY, -DLATE_BIT, -DFLAGS, -DNO_WITHDRAWAL, -DNO_RELEASE, -DANY_ORDER
 *                       mutations, each of which a check must catch
 */

#define STRIPES 2
#define HAS(mask, index) ((mask) >> (index) & 1)

bit held[STRIPES];
byte announcers;  /* a bit for each line that has ever been used */
byte announced[LINES * STRIPES];
#define COUNT(line, stripe) announced[(line) * STRIPES + (stripe)]

/* In place of an element's value, which would only multiply the states. */
bit overtaken[STRIPES];  /* the element has changed since its holder loaded it */
byte loaded[STRIPES];    /* by so many holders, which have yet to store it */
#define change(stripe) overtaken[stripe] = loaded[stripe] > 0

#ifdef FLAGS
#define announce() COUNT(line, stripe) = 1
#define withdraw() COUNT(line, stripe) = 0
#else
#define announce() COUNT(line, stripe)++
#define withdraw() COUNT(line, stripe)--
#endif

inline set_bit() {
    if
    :: !HAS(announcers, line) -> announcers = announcers | 1 << line
    :: else
    fi
}

/* `operate_announced` */
proctype origin(byte line) {
    byte stripe;
    do
    :: if :: stripe = 0 :: stripe = 1 fi;
#ifndef LATE_BIT
       set_bit();
#endif
       do
       :: !held[stripe] ->
          announce();
          if
#ifndef NO_SECOND_LOOK
          :: held[stripe] ->
#ifdef NO_WITHDRAWAL
             !held[stripe];
#endif
             withdraw()
#endif
          :: else -> change(stripe); withdraw(); break
          fi
       od;
#ifdef LATE_BIT
       set_bit();
#endif
       stripe = 0
    :: break
    od
}

inline release_all() {
    if :: HAS(taken, 0) -> held[0] = 0 :: else fi;
    if :: HAS(taken, 1) -> held[1] = 0 :: else fi
}

inline take(stripe) {
    if
    :: !HAS(wanted, stripe)
    :: atomic { HAS(wanted, stripe) && !held[stripe] -> held[stripe] = 1; taken = taken | 1 << stripe }
    :: HAS(wanted, stripe) && held[stripe] && !is_patient -> goto give_up
    fi
}

/* One load of `is_announced`. A patient holder would search again and again, until this count is zero. */
inline look(line, stripe) {
    if
    :: !HAS(lines, line) || !HAS(wanted, stripe) || !COUNT(line, stripe)
    :: else -> !is_patient || !COUNT(line, stripe); if :: goto search :: !is_patient -> goto give_up fi
    fi
}

/* `lock_stripes` or `lock_as`, the update, and `unlock_stripes` */
proctype holder(bool is_patient, is_backwards) {
    byte wanted, taken, lines;
    do
    :: if :: wanted = 1 :: wanted = 2 :: wanted = 3 fi;
       if
       :: is_backwards -> take(1); take(0)
       :: else -> take(0); take(1)
       fi;
search:
#ifndef NO_LOOK
       lines = announcers;
       look(0, 0);
#ifdef FIRST_STRIPE_ONLY
       if :: wanted == 2 -> look(0, 1) :: else fi;
#else
       look(0, 1);
#endif
#if LINES > 1
       look(1, 0);
       look(1, 1);
#endif
#endif
       d_step { lines = 0; loaded[0] = loaded[0] + HAS(wanted, 0); loaded[1] = loaded[1] + HAS(wanted, 1) }
       if :: HAS(wanted, 0) -> d_step { assert(!overtaken[0]); loaded[0]--; change(0) } :: else fi;
       if :: HAS(wanted, 1) -> d_step { assert(!overtaken[1]); loaded[1]--; change(1) } :: else fi;
       goto unlock;
give_up:
#ifdef NO_RELEASE
       taken = 0;
#endif
unlock:
       release_all();
       d_step { wanted = 0; taken = 0; lines = 0 }
    :: break
    od
}

#ifndef ANY_ORDER
#define ANY_ORDER 0
#endif

init {
    atomic {
        run origin(0);
        run origin(LINES - 1);
        run holder(PATIENT > 1, false);
        run holder(PATIENT > 0, ANY_ORDER)
    }
}
