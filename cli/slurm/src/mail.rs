//! `--mail-type` and `--mail-user`. A mistake in either only warns, since no job should be refused over its mail.

use rackem_client::api::{JobSpec, NotifyOn};
use rackem_state::check_mail_addresses;
use rackem_text::excerpt;

use super::options::Options;

const ALL: [NotifyOn; 5] = [NotifyOn::Begin, NotifyOn::End, NotifyOn::Fail, NotifyOn::Requeue, NotifyOn::InvalidDepend];

/// As in Slurm, the last `--mail-type` holds, and `NONE` anywhere in it outweighs the rest.
pub fn occasions(options: &Options) -> Vec<i32> {
    let Some(given) = options.get("mail-type") else { return Vec::new() };
    let mut occasions = Vec::new();
    for word in given.value.to_uppercase().split(',').map(str::trim) {
        let known = NotifyOn::from_str_name(&format!("NOTIFY_ON_{word}")).filter(|one| *one != NotifyOn::Unspecified);
        match (word, known) {
            ("NONE", _) => return Vec::new(),
            ("ALL", _) => occasions.extend(ALL),
            // There are no burst buffers, so nothing is ever staged out.
            ("STAGE_OUT" | "", _) => {}
            (_, Some(occasion)) => occasions.push(occasion),
            (_, None) => given.warn(format_args!("{:?} is no type of mail, and is ignored", excerpt(word, 40))),
        }
    }
    occasions.into_iter().map(i32::from).collect()
}

/// Empty for the owner's own address. Scripts often keep an address while their mail is turned off.
pub fn address(options: &Options, is_needed: bool) -> String {
    let Some(given) = options.get("mail-user").filter(|given| is_needed && !given.value.is_empty()) else {
        return String::new();
    };
    match check_mail_addresses(&given.value) {
        Ok(()) => given.value.clone(),
        Err(cause) => {
            given.warn(format_args!("{cause}; mail goes to the job's owner"));
            String::new()
        }
    }
}

/// The line of `scontrol show job`, for a job that asks for mail.
pub fn record(spec: &JobSpec, owner: &str) -> Option<String> {
    let types = Vec::from_iter(spec.notify().map(|occasion| occasion.as_str_name().trim_start_matches("NOTIFY_ON_")));
    let address = if spec.mail_user.is_empty() { owner } else { &spec.mail_user };
    (!types.is_empty()).then(|| format!("MailUser={address} MailType={}", types.join(",")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::of;

    #[test]
    fn types_are_read_as_slurm_reads_them() {
        for (flags, expected) in [
            ("--mail-type=all", "BEGIN,END,FAIL,REQUEUE,INVALID_DEPEND"),
            ("--mail-type=BEGIN --mail-type=End,time_limit_80,ARRAY_TASKS", "END,TIME_LIMIT_80,ARRAY_TASKS"),
            ("--mail-type=STAGE_OUT,FIAL,TIME_LIMIT", "TIME_LIMIT"),
            ("--mail-type=END,NONE", ""),
        ] {
            let spec = JobSpec { notify: occasions(&of(&format!("sbatch {flags}")).unwrap()), ..JobSpec::default() };
            let line = record(&spec, "ada").unwrap_or_default();
            assert_eq!(line.trim_start_matches("MailUser=ada MailType="), expected, "{flags}");
        }
    }

    #[test]
    fn what_is_no_address_is_left_out() {
        let read = |value: &str| address(&of(&format!("sbatch --mail-user={value}")).unwrap(), true);
        assert_eq!(read("ada@example.org,bo"), "ada@example.org,bo");
        assert_eq!(["-oQ/tmp", "$USER@example.org", "<you>"].map(read), [""; 3]);
    }
}
