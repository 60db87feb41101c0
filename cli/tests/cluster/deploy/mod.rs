//! What is in `deploy/`, and the install guide, tried in containers that reach only each other.

mod compose;
mod docker;
mod guide;
mod helm;
mod hosts;
mod repair;
mod ssh;
