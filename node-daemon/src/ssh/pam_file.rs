//! rackem's lines in sshd's PAM file, as text.
//!
//! The `account` lines come first, so that no `sufficient` module lets a user past them. The `session` lines come last,
//! because pam_systemd moves the session to a cgroup of its own. Root and the admins jump over rackem's module by means
//! of a stock one, so they get in even if all of rackem is missing.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, ensure};

const BEGIN: &str = "# BEGIN rackem. Change these lines with `rackem ssh`. Admins: ";
const END: &str = "# END rackem";
/// Linux-PAM follows this many includes.
const DEEPEST_INCLUDE: u32 = 16;

/// Someone who may always log in, outside any job.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Admin {
    User(String),
    Group(String),
}

impl FromStr for Admin {
    type Err = String;

    fn from_str(text: &str) -> Result<Admin, String> {
        let text = text.trim();
        let name = text.strip_prefix('@').unwrap_or(text);
        let is_plain = |c: char| c.is_alphanumeric() || " ._-@$".contains(c);
        if !(1..=256).contains(&name.len()) || !name.chars().all(is_plain) {
            return Err("expected a user or an @group, of up to 256 letters, digits, spaces and ._-@$".into());
        }
        Ok(if text.starts_with('@') { Admin::Group(name.into()) } else { Admin::User(name.into()) })
    }
}

impl fmt::Display for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Admin::User(name) => write!(f, "{name}"),
            Admin::Group(name) => write!(f, "@{name}"),
        }
    }
}

/// The paths have no spaces.
#[derive(Debug, PartialEq)]
pub struct Rule {
    pub admins: Vec<Admin>,
    pub module: String,
    pub program: String,
    pub folder: String,
}

impl Rule {
    /// The one that [`Rule::put_into`] has written, if any.
    pub fn find(text: &str) -> Option<Rule> {
        let admins = text.lines().find_map(|line| line.strip_prefix(BEGIN))?.split(',').skip(1);
        let admins = admins.map(|admin| admin.parse().ok()).collect::<Option<_>>()?;
        let last = text.lines().take_while(|line| *line != END).last()?;
        let words = Vec::from_iter(last.split(' '));
        let ["account", "requisite", module, program, folder] = words[..] else { return None };
        Some(Rule { admins, module: module.into(), program: program.into(), folder: folder.into() })
    }

    /// Root first.
    pub fn all_admins(&self) -> String {
        let named = self.admins.iter().map(Admin::to_string);
        Vec::from_iter(["root".to_owned()].into_iter().chain(named)).join(", ")
    }

    fn lines(&self, stack: &str) -> String {
        let mut tests = vec!["uid eq 0".to_owned()];
        tests.extend(self.admins.iter().map(|admin| match admin {
            Admin::User(name) => format!("user = [{name}]"),
            Admin::Group(name) => format!("user ingroup [{name}]"),
        }));
        let mut lines = vec![format!("{BEGIN}{}", self.all_admins())];
        for (index, test) in tests.iter().enumerate() {
            let jump = tests.len() - index;
            lines.push(format!("{stack} [success={jump} default=ignore] pam_succeed_if.so quiet {test}"));
        }
        lines.push(format!("{stack} requisite {} {} {}\n{END}\n", self.module, self.program, self.folder));
        lines.join("\n")
    }

    /// In place of any earlier rule.
    pub fn put_into(&self, text: &str) -> anyhow::Result<String> {
        Ok([self.lines("account"), without_rule(text)?, self.lines("session")].concat())
    }
}

pub fn has_rule(text: &str) -> bool {
    text.lines().any(|line| line.starts_with(BEGIN))
}

pub fn without_rule(text: &str) -> anyhow::Result<String> {
    let (mut kept, mut is_inside) = (String::new(), false);
    for (index, line) in text.lines().enumerate() {
        if line.starts_with(BEGIN) || line == END {
            ensure!(is_inside == (line == END), "line {}: rackem's BEGIN and END do not pair up", index + 1);
            is_inside = !is_inside;
        } else if !is_inside {
            kept.extend([line, "\n"]);
        }
    }
    ensure!(!is_inside, "the last BEGIN of rackem's has no END");
    Ok(kept)
}

/// Fails if the session stack can succeed before its end, which would leave a session outside its job.
pub fn check_stack_runs_through(file: &Path) -> anyhow::Result<()> {
    check_included(file, 0)
}

fn check_included(file: &Path, depth: u32) -> anyhow::Result<()> {
    ensure!(depth <= DEEPEST_INCLUDE, "{} includes itself", file.display());
    let text = std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    for (index, line) in text.lines().enumerate() {
        let words = Vec::from_iter(line.split('#').next().unwrap_or_default().split_whitespace());
        let is_session = |stack: &str| stack.trim_start_matches('-').eq_ignore_ascii_case("session");
        let ends =
            |word: &&str| word.eq_ignore_ascii_case("sufficient") || word.trim_end_matches(']').ends_with("=done");
        match words[..] {
            ["@include", name] => check_included(&file.with_file_name("").join(name), depth + 1)?,
            [stack, "include", name] if is_session(stack) => {
                check_included(&file.with_file_name("").join(name), depth + 1)?;
            }
            [stack, ..] if is_session(stack) => ensure!(
                !words.iter().any(ends),
                "{}, line {}: `sufficient` or `done` would skip rackem's module; make the line `optional`",
                file.display(),
                index + 1
            ),
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const STOCK: &str = "@include common-account\nsession required pam_limits.so\n";

    fn rule(admins: &[&str]) -> Rule {
        let admins = admins.iter().map(|admin| admin.parse().unwrap()).collect();
        Rule { admins, module: "/m.so".into(), program: "/rackem".into(), folder: "/node".into() }
    }

    #[test]
    fn a_rule_replaces_an_earlier_one_and_leaves_no_trace() {
        let (first, second) = (rule(&[]), rule(&["ada", "@domain admins"]));
        let text = second.put_into(&first.put_into(STOCK).unwrap()).unwrap();
        let session = "session [success=3 default=ignore] pam_succeed_if.so quiet uid eq 0\n\
                       session [success=2 default=ignore] pam_succeed_if.so quiet user = [ada]\n\
                       session [success=1 default=ignore] pam_succeed_if.so quiet user ingroup [domain admins]\n\
                       session requisite /m.so /rackem /node\n# END rackem\n";
        assert!(text.starts_with(BEGIN) && text.ends_with(session), "{text}");
        assert_eq!(Rule::find(&text), Some(second));
        assert_eq!(Rule::find(&first.put_into(&text).unwrap()), Some(first));
        assert_eq!(without_rule(&text).unwrap(), STOCK);
        // Or the site's own lines would go with rackem's.
        assert!(without_rule(&text.replacen(END, "", 1)).is_err());
    }

    #[test]
    fn a_name_cannot_become_pams_syntax() {
        for name in ["", "@", "a]b", "a#b", "a\nb", "a\\", "@a:b", "a,b"] {
            assert!(name.parse::<Admin>().is_err(), "{name:?}");
        }
    }

    #[test]
    fn a_session_stack_that_can_end_early_is_found_through_includes() {
        let folder = tempfile::tempdir().unwrap();
        let check = |common: &str| {
            std::fs::write(folder.path().join("sshd"), "auth sufficient pam_unix.so\n@include common\n").unwrap();
            std::fs::write(folder.path().join("common"), common).unwrap();
            check_stack_runs_through(&folder.path().join("sshd")).map_err(|error| error.to_string())
        };
        assert_eq!(check("session optional pam_systemd.so # not sufficient"), Ok(()));
        for line in ["session sufficient pam_x.so", "-session [default=ignore success=done] pam_x.so"] {
            assert!(check(line).unwrap_err().contains("common, line 1"), "{line}");
        }
        assert!(check("session include common").unwrap_err().contains("includes itself"));
    }
}
