//! The stored form of notifications, and of the commands on them.

use rackem_proto::store as pb;
use rackem_state::command::{MarkNotified, Remind};
use rackem_state::{Mailbox, Notification, Notify, NotifyRecord, Occasion, Occasions, TaskEndings};

use super::{Wire, enums, messages, wire};

wire!(Occasions as u32, |this| this.0, |stored| Occasions(stored));

enums! {
    Occasion {
        Begin, End, Fail, Requeue, Preempt, Stall, TimeLimit, TimeLimit90, TimeLimit80, TimeLimit50, InvalidDepend, Hold
    }
}

messages! {
    TaskEndings { completed, failed, timed_out, cancelled, lowest_exit_code, highest_exit_code }
    NotifyRecord { target, told, endings, counted_from }
    Notification {
        epoch, number, at, occasion, job, task, is_for_array, name, mail_user, state, attempt, exit_code, elapsed,
        reason, endings, dropped
    }
    Mailbox { user, waiting, mailed, posted }
    Remind { attempt, occasion }
    MarkNotified { user, mailed, posted }
}

messages! {
    defaulted:
    Notify { on, each_task, mail_user }
}
