//! What a job asks to be told of, between the API's terms and the state's.

use rackem_proto::api::{JobSpec, NotifyOn};
use rackem_state::{Notify, Occasion};

const OCCASIONS: [(NotifyOn, Occasion); 11] = [
    (NotifyOn::Begin, Occasion::Begin),
    (NotifyOn::End, Occasion::End),
    (NotifyOn::Fail, Occasion::Fail),
    (NotifyOn::Requeue, Occasion::Requeue),
    (NotifyOn::Preempt, Occasion::Preempt),
    (NotifyOn::Stall, Occasion::Stall),
    (NotifyOn::TimeLimit, Occasion::TimeLimit),
    (NotifyOn::TimeLimit90, Occasion::TimeLimit90),
    (NotifyOn::TimeLimit80, Occasion::TimeLimit80),
    (NotifyOn::TimeLimit50, Occasion::TimeLimit50),
    (NotifyOn::InvalidDepend, Occasion::InvalidDepend),
];

pub(super) fn read(wire: &JobSpec) -> Result<Notify, String> {
    let mut notify = Notify { mail_user: wire.mail_user.clone(), ..Notify::default() };
    for &number in &wire.notify {
        match OCCASIONS.iter().find(|(asked, _)| i32::from(*asked) == number) {
            Some((_, occasion)) => notify.on.insert(*occasion),
            None if number == i32::from(NotifyOn::ArrayTasks) => notify.each_task = true,
            None => return Err(format!("{number} is not a known occasion for --notify")),
        }
    }
    Ok(notify)
}

pub(super) fn show(notify: &Notify) -> Vec<i32> {
    let asked = OCCASIONS.into_iter().filter(|(_, occasion)| notify.on.contains(*occasion)).map(|(asked, _)| asked);
    asked.chain(notify.each_task.then_some(NotifyOn::ArrayTasks)).map(i32::from).collect()
}
