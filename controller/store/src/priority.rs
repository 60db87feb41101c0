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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn only_the_urgent_thread_goes_ahead_and_not_for_its_long_work() {
        let lead = || getpriority_process(Some(getpid())).unwrap() - getpriority_process(None).unwrap();
        let leads = std::thread::spawn(move || [(urgent(), lead()).1, unhurried(lead), lead()]);
        assert_eq!(leads.join().unwrap(), [10, 0, 10]);
        assert_eq!(lead(), 0);
    }
}
