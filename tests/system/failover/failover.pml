/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * One session of replication with on-loss=wait: the release of output, and the
 * claim that decides who goes on.  docs/failover.md describes the protocol, and
 * test_model.py runs this, also once for each BUG_* below.
 * With CONFIRM_RESTART it is a session of "specvm protect", in which libvirt
 * may start either side at any time.
 *
 * The guest's history is a number: how many epochs it has run for.  Output of
 * epoch n may be seen once the side that goes on is sure to have epoch n.
 */

#define EPOCHS 3

mtype = {
    /* states of either QEMU; "alone" is state off with a running guest */
    dead, protected, leaving, quitting, asking, lost, deposed, unconfirmed, alone,
    standby,
    /* the link, as the standby sees it */
    up, broken, closed,
    /* the arbiter's record */
    nobody, primary_won, standby_won,
    /* messages */
    epoch, ack, goodbye, will_ask, farewell, depose
};

/* Each way keeps order, and may deliver late or never, as TCP does. */
chan to_standby = [2] of { mtype, byte };
chan to_primary = [2] of { mtype, byte };

mtype p_state = protected;
byte p_cut;                     /* epochs cut; the first is the first sync */
byte p_acked;
bool p_marker = true;           /* the file beside the journal */

mtype s_state = standby;
mtype s_link = up;
byte s_has;                     /* the last whole epoch; 0: not synced */
bool s_owes_ack;
bool s_dismissed;               /* by a goodbye, so its primary will not ask */
bool s_marker = true;

mtype record = nobody;

/* What the world outside has seen. */
byte released;                  /* the last epoch whose output left the primary */
bool p_spoke;                   /* output of its own, which the peer lacks */
bool s_spoke;
byte s_resumed;                 /* the epoch from which the standby ran */

/* At most one side goes on, and it has all that was released. */
active proctype promises()
{
end:
    if
    :: p_spoke && s_spoke -> assert(!(p_spoke && s_spoke))
    :: s_spoke && released > s_resumed -> assert(released <= s_resumed)
#ifdef REACH
    /* For controls: a run that comes to this state is reported. */
    :: REACH -> assert(false)
#endif
    fi
}

inline primary_exits()
{
    d_step { p_state != dead; p_state = dead; p_acked = 0 }
}

/* Its RAM goes with it, and its disks need not have been synced. */
inline standby_exits()
{
    d_step {
        s_state != dead;
        s_state = dead;
        s_link = broken;
        s_has = 0;
        s_owes_ack = false;
        s_dismissed = false
    }
}

active proctype primary()
{
    byte n;
end:
    do
    :: d_step {
        p_state == protected && p_cut < EPOCHS && nfull(to_standby);
        p_cut++;
        to_standby ! epoch, p_cut
#ifdef BUG_RELEASE_WHEN_SENT
        ; released = p_cut
#endif
    }
    /* An acknowledgement counts whenever it comes, even after a takeover. */
    :: d_step {
        (p_state == protected || p_state == leaving || p_state == quitting ||
         p_state == asking) && to_primary ? [ack, n];
        to_primary ? ack, n;
        p_acked = n;
        n = 0
    }
    :: d_step { p_state != dead && released < p_acked; released++ }
    :: d_step { p_state == alone && !p_spoke; p_spoke = true }

    /* Silence.  The timeout may strike at any moment, on a healthy link too. */
    :: d_step {
        p_state == protected || p_state == leaving;
#ifdef BUG_CONTINUE_ON_LOSS
        p_state = alone
#else
        if
        :: p_cut == 0 -> p_marker = false; p_state = alone
        :: else -> p_state = lost
        fi
#endif
    }
    :: d_step {
        p_state == protected && to_primary ? [depose, 0];
        to_primary ? depose, 0;
        p_state = deposed
    }

    /* A deliberate end: unprotect with no claim, or quit and power-off. */
    :: d_step {
        p_state == protected && nfull(to_standby);
        to_standby ! goodbye, 0;
#ifdef BUG_UNPROTECT_UNCONFIRMED
        p_marker = false; p_state = alone
#else
        p_state = leaving
#endif
    }
    :: d_step {
        p_state == protected && nfull(to_standby);
        to_standby ! goodbye, 0;
#ifdef BUG_QUIT_UNCONFIRMED
        p_marker = false;
#endif
        p_state = quitting
    }
    :: d_step {
        (p_state == leaving || p_state == quitting) &&
            to_primary ? [farewell, 0];
        to_primary ? farewell, 0;
        p_marker = false;
        p_state = (p_state == leaving -> alone : dead)
    }
#ifdef CONFIRM_RESTART
    /* A quit while the guest lives: the standby may still take over. */
    :: d_step {
        p_state == protected && nfull(to_standby);
        to_standby ! will_ask, 0;
        p_state = asking
    }
    :: d_step {
        p_state == asking && to_primary ? [farewell, 0];
        to_primary ? farewell, 0;
#ifdef BUG_FORGETS_TO_ASK
        p_marker = false;
#endif
        p_state = dead;
        p_acked = 0
    }
#endif

    :: primary_exits()
    :: d_step {
        p_state == dead;
#ifdef BUG_RESTART_UNASKED
        p_marker = false;
#endif
        p_state = (p_marker -> unconfirmed : alone)
    }
    od
}

active proctype backup()
{
    byte n;
end:
    do
    :: d_step {
        s_state == standby && s_link == up && !s_owes_ack &&
            to_standby ? [epoch, n];
        to_standby ? epoch, n;
        s_has = n;
        s_owes_ack = true;
        n = 0
    }
    :: d_step {
        s_state == standby && s_link == up && s_owes_ack && nfull(to_primary);
        to_primary ! ack, s_has;
        s_owes_ack = false
    }
#ifdef BUG_ACK_BEFORE_WHOLE
    :: d_step {
        s_state == standby && s_link == up && to_standby ? [epoch, n] &&
            nfull(to_primary);
        to_primary ! ack, s_has + 1
    }
#endif
    :: d_step {
        s_state == standby && !s_owes_ack && to_standby ? [goodbye, 0] &&
            s_link == up && nfull(to_primary);
        to_standby ? goodbye, 0;
        s_link = closed;
        s_dismissed = true;
        to_primary ! farewell, 0
    }
    :: d_step {
        s_state == standby && !s_owes_ack && to_standby ? [will_ask, 0] &&
            s_link == up && nfull(to_primary);
        to_standby ? will_ask, 0;
        s_link = closed;
        to_primary ! farewell, 0
    }
    :: d_step { s_state == standby && s_link == up; s_link = broken }
    :: d_step { s_state == alone && !s_spoke; s_spoke = true }
    :: d_step {
        s_state == alone && s_link == up && nfull(to_primary);
        to_primary ! depose, 0;
        s_link = closed
    }

    :: standby_exits()
    :: d_step {
        s_state == dead;
#ifdef BUG_STANDBY_RESTARTS_UNASKED
        s_marker = false;
#endif
        s_state = (s_marker -> unconfirmed : alone)
    }
    od
}

/* Claims on their way.  One may arrive after its sender gave up, or died. */
bool p_claiming;
bool s_claiming;

/* No process has to move, so an outage is a run in which this one does not. */
active proctype arbiter()
{
end:
    do
    :: d_step {
        p_claiming;
        p_claiming = false;
        record = (record == nobody -> primary_won : record)
    }
    :: d_step {
        s_claiming;
        s_claiming = false;
        record = (record == nobody -> standby_won : record)
    }
#ifdef BUG_CLAIM_EXPIRES
    :: record = nobody
#endif
    od
}

/*
 * One pass of a supervisor: see a state, claim, hear the verdict, act on it.
 * Between any two of these it may die, time out or lose the reply, and begin
 * again with no memory: that is each "true".
 */
#define SUPERVISE(sees, claiming, ours, wins, loses)    \
    do                                                  \
    :: d_step { sees; claiming = true };                \
        if                                              \
        :: WON(ours) -> if :: wins :: true fi           \
        :: LOST(ours) -> if :: loses :: true fi         \
        :: true                                         \
        fi                                              \
    od

#define LOST(ours) (record != nobody && record != ours)
#ifdef BUG_SILENCE_MEANS_YES
#define WON(ours) (record == ours || record == nobody)
#else
#define WON(ours) (record == ours)
#endif

inline unprotect()
{
    d_step {
        p_state == lost || p_state == unconfirmed;
        p_marker = false;
        p_state = alone
    }
}

/* With the session as its argument, so QEMU refuses it after a goodbye. */
inline take_over()
{
    d_step {
#if defined(BUG_TAKEOVER_AFTER_GOODBYE)
        s_state == standby;
#elif defined(BUG_RESTARTED_STANDBY_CLAIMS)
        s_state == unconfirmed || (s_state == standby && !s_dismissed);
#else
        s_state == standby && !s_dismissed;
#endif
        s_marker = false;
        s_resumed = s_has;
        s_state = alone
    }
}

/* On a live link, this is "specvm unprotect --arbiter". */
active proctype primary_supervisor()
{
end:
    SUPERVISE(p_state == lost || p_state == unconfirmed || p_state == protected,
              p_claiming, primary_won, unprotect(), primary_exits())
}

#ifdef BUG_RESTARTED_STANDBY_CLAIMS
#define MAY_TAKE_OVER (s_state == unconfirmed)
#else
#define MAY_TAKE_OVER (s_state == standby && s_has > 0 && !s_dismissed)
#endif

/* On a live link, this is "specvm takeover --arbiter". */
active proctype standby_supervisor()
{
end:
    SUPERVISE(MAY_TAKE_OVER, s_claiming, standby_won, take_over(),
              standby_exits())
}

#ifdef CONFIRM_RESTART
/*
 * "specvm protect" on a side that runs alone, which a supervisor does with
 * --renew.  It overwrites the other side if that is fenced, and then the next
 * session begins.  Only a side that can never go on may be overwritten.
 */
#ifdef BUG_RENEWS_IN_DOUBT
#define P_RENEWS (p_state == alone || p_state == unconfirmed)
#else
#define P_RENEWS (p_state == alone)
#endif

active proctype renewal()
{
end:
    if
    :: d_step {
        P_RENEWS && s_marker;
        assert(record != standby_won || s_has == 0 || s_dismissed)
    }
    :: d_step {
        s_state == alone && p_marker;
        assert(record == standby_won)
    }
    fi
}
#endif
