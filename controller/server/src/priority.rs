//! Which of a controller's threads go first when the CPUs are all busy. On Linux each thread has its own nice value.

use rustix::process::{getpid, getpriority_process, setpriority_process};

fn go_ahead_of_main_thread(by: i32) {
    let _ = getpriority_process(Some(getpid())).and_then(|main| setpriority_process(None, main - by));
}

/// For the threads whose late turn could cause an election. Without root or `LimitNICE` it does nothing.
pub fn urgent() {
    go_ahead_of_main_thread(10);
}

/// Runs long work that an urgent thread has been given, at the ordinary priority.
pub fn unhurried<T>(work: impl FnOnce() -> T) -> T {
    go_ahead_of_main_thread(0);
    let done = work();
    urgent();
    done
}
