//! Whether a job may join the queue, and what it is told. [`Admission::admit`] is the one way in.

mod admit;
mod bookings;
mod charging;
mod constraints;
mod limits;
mod roles;
mod shapes;

pub use admit::{Admitted, Application, Rejection};
pub use charging::settle_account;
pub use shapes::{Admission, Verdict, add_spares, check_possible, fits_on, fragility};
