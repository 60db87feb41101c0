//! How the sending of notifications goes.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;

use super::sheet::{Labels, Sheet, labels};
use crate::controller::Controller;
use crate::leader::Office;
use crate::notify::{Receiver, Verdict};

pub(super) fn write(sheet: &mut Sheet, controller: &Controller, office: Option<&Office>) {
    let (notifier, counts) = (&controller.notifier, Family::<Labels, Counter>::default());
    for receiver in Receiver::ALL {
        for verdict in Verdict::ALL {
            let labels = labels(["receiver", "result"], [receiver.word(), verdict.word()]);
            counts.get_or_create(&labels).inc_by(notifier.counter(receiver, verdict).get());
        }
    }
    sheet.add("rackem_notifications", "What has become of notifications, and of tries to send them", counts);
    let configured = Receiver::ALL.map(|receiver| ([receiver.word()], notifier.has(receiver).into()));
    sheet.gauges("rackem_notify_configured", "1 if this controller has the receiver", ["receiver"], configured);
    if office.is_some() {
        let state = controller.state();
        let waiting = Receiver::ALL.map(|receiver| {
            let count: usize = state.mailboxes().map(|mailbox| receiver.unsent(mailbox).len()).sum();
            ([receiver.word()], if notifier.has(receiver) { count as f64 } else { 0.0 })
        });
        sheet.gauges("rackem_notifications_waiting", "Notifications that are yet to be sent", ["receiver"], waiting);
    }
}
