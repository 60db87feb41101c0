//! What a submission is told before it joins the queue.

mod charging;
mod shapes;

pub use charging::settle_account;
pub use shapes::{Admission, Verdict, add_spares, check_possible, fits_on, fragility, rule_messages, settle_segment};
