//! Signals by name, and the `SIG@SECONDS` of a job's warning.

use crate::{Error, Span, excerpt};

/// Linux's, from 1. They are the same on x86-64 and arm64.
const NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE", "ALRM", "TERM",
    "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO",
    "PWR", "SYS",
];

/// As in Slurm.
pub const DEFAULT_LEAD: Span = Span::secs(60);

/// Without `SIG`.
pub fn name(number: u32) -> Option<&'static str> {
    NAMES.get(number.checked_sub(1)? as usize).copied()
}

/// Refuses a signal that cannot serve as a warning.
pub fn check_warning(number: u32) -> Result<(), Error> {
    match name(number) {
        None => Err(Error(format!("a warning is a signal from 1 to {}, not {number}", NAMES.len()))),
        Some(name @ ("KILL" | "STOP")) => Err(Error(format!("a program cannot catch SIG{name}, so it is no warning"))),
        Some(_) => Ok(()),
    }
}

fn digits(text: &str) -> Option<u32> {
    text.parse().ok().filter(|_| text.bytes().all(|b| b.is_ascii_digit()))
}

/// Reads `USR1`, `sigterm` or `10`.
pub fn parse(text: &str) -> Result<u32, Error> {
    let upper = text.trim().to_ascii_uppercase();
    let bare = upper.strip_prefix("SIG").unwrap_or(&upper);
    let number = digits(&upper).or_else(|| (1..).zip(NAMES).find(|(_, name)| *name == bare).map(|(number, _)| number));
    let number = number.ok_or_else(|| Error(format!("{:?} is not a signal; write such as USR1", excerpt(text, 40))))?;
    name(number).map(|_| number).ok_or_else(|| Error(format!("a signal is from 1 to {}, not {number}", NAMES.len())))
}

/// Reads `USR1@120`, `sigterm@2m` or `10`, and gives the signal's number and the lead.
pub fn parse_warning(text: &str) -> Result<(u32, Span), Error> {
    let (signal, lead) = text.split_once('@').map_or((text, None), |(signal, lead)| (signal, Some(lead.trim())));
    let upper = signal.trim().to_ascii_uppercase();
    if upper.split_once(':').is_some_and(|(prefix, _)| ["B", "R", "BR", "RB"].contains(&prefix)) {
        return Err(Error("leave out Slurm's B: and R:; the signal goes to the process of every task".into()));
    }
    let number = parse(signal)?;
    check_warning(number)?;
    let lead = match lead {
        None => DEFAULT_LEAD,
        Some(seconds) if digits(seconds).is_some() => format!("{seconds}s").parse()?,
        Some(duration) => duration.parse()?,
    };
    Ok((number, lead))
}

/// In a form that [`parse_warning`] reads.
pub fn show_warning(number: u32, lead: Span) -> String {
    let signal = name(number).map_or_else(|| number.to_string(), String::from);
    if lead.0.is_multiple_of(1_000) { format!("{signal}@{}", lead.0 / 1_000) } else { format!("{signal}@{lead}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_reads_alike() {
        for text in ["USR1@120", "SIGUSR1@120", "sigUsr1@2m", "10@120s", " usr1 @ 120 "] {
            assert_eq!(parse_warning(text), Ok((10, Span::secs(120))), "{text}");
        }
        assert_eq!(parse_warning("TERM"), Ok((15, DEFAULT_LEAD)));
        for text in ["SYS@0", "HUP@90", "USR2@1s500ms"] {
            assert_eq!(parse_warning(text).map(|(number, lead)| show_warning(number, lead)).as_deref(), Ok(text));
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (text, expected) in [
            ("KILL@5", "cannot catch SIGKILL"),
            ("19", "cannot catch SIGSTOP"),
            ("0", "from 1 to 31"),
            ("34@5", "from 1 to 31"),
            ("b:USR1@5", "Slurm's B: and R:"),
            ("USR3", "is not a signal"),
            ("@5", "is not a signal"),
            ("USR1@", "is not a duration"),
            ("USR1@-5", "is not a duration"),
            ("USR1@4000000000", "longer than the limit"),
        ] {
            let error = parse_warning(text).unwrap_err().0;
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
