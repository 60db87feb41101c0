//! The tables of `node.toml` that say how the node is checked and repaired, and their limits.

use std::path::PathBuf;

use anyhow::ensure;
use rackem_text::Span;
use serde::Deserialize;

use crate::settings::Settings;

const MAX_CHECKS: usize = 32;
const MAX_NAME_BYTES: usize = 40;
const MAX_ADDRESS_BYTES: usize = 253;
const MAX_FAILURES: u32 = 100;
const SHORTEST: Span = Span(100);
/// A restart waits for it.
const LONGEST_STALL_HOOK: Span = Span::minutes(10);
const LONGEST: Span = Span::days(1);

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Health {
    /// Between looks at the GPUs. Cliques change at run time, and a fabric comes up some time after boot.
    pub interval: Span,
    /// A call into a wedged driver may never return.
    pub driver_timeout: Span,
    /// How long something that often passes by itself may last before the node asks for a repair.
    pub settle_time: Span,
    /// How long a process may outlive SIGKILL before the node takes no new work.
    pub unkillable_fault: Span,
    /// And before it asks for a repair.
    pub unkillable_warning: Span,
    /// This many in a row are a warning.
    pub prolog_failures: u32,
    /// Whether a job starts only on GPUs that nothing else uses.
    pub check_gpu_use: bool,
    /// An unused GPU is not quite empty.
    #[serde(deserialize_with = "crate::settings::size")]
    pub max_idle_memory: u64,
    /// How long a launch waits for that.
    pub gpu_release_timeout: Span,
}

impl Default for Health {
    fn default() -> Health {
        Health {
            interval: Span::secs(5),
            driver_timeout: Span::secs(10),
            settle_time: Span::minutes(5),
            unkillable_fault: Span::secs(10),
            unkillable_warning: Span::minutes(10),
            prolog_failures: 3,
            check_gpu_use: true,
            max_idle_memory: 4 << 30,
            gpu_release_timeout: Span::minutes(1),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum XidAction {
    Ignore,
    Warning,
    Fatal,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Imex {
    /// Off where the service runs only during jobs.
    pub check: bool,
    pub interval: Span,
    pub timeout: Span,
    /// Writes the list of the domain's nodes, and restarts the service when that changes.
    pub manage: bool,
    /// A program and its arguments.
    pub restart: Vec<String>,
    /// How the list names this node.
    pub address: Option<String>,
}

impl Default for Imex {
    fn default() -> Imex {
        Imex {
            check: true,
            interval: Span::secs(10),
            timeout: Span::secs(10),
            manage: false,
            restart: ["systemctl", "restart", "nvidia-imex"].map(Into::into).into(),
            address: None,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckSeverity {
    Fault,
    #[default]
    Warning,
    Fatal,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Check {
    pub name: String,
    /// A program, or a folder of them.
    pub run: PathBuf,
    #[serde(default = "seconds::<60>")]
    pub interval: Span,
    #[serde(default = "seconds::<30>")]
    pub timeout: Span,
    #[serde(default)]
    pub severity: CheckSeverity,
    /// The severity applies from this many in a row. Fewer are a fault.
    #[serde(default = "twice")]
    pub failures: u32,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hook<const TIMEOUT_SECONDS: u64> {
    /// A program, or a folder of them.
    pub run: PathBuf,
    #[serde(default = "seconds::<TIMEOUT_SECONDS>")]
    pub timeout: Span,
}

fn seconds<const N: u64>() -> Span {
    Span::secs(N)
}

fn twice() -> u32 {
    2
}

fn span(key: &str, span: Span) -> anyhow::Result<()> {
    ensure!((SHORTEST..=LONGEST).contains(&span), "`{key}` must be from {SHORTEST} to {LONGEST}");
    Ok(())
}

fn failures(key: &str, count: u32) -> anyhow::Result<()> {
    ensure!((1..=MAX_FAILURES).contains(&count), "`{key}` must be from 1 to {MAX_FAILURES}");
    Ok(())
}

fn script(table: &str, run: &std::path::Path, timeout: Span) -> anyhow::Result<()> {
    ensure!(run.is_absolute(), "`{table}.run` must be the absolute path of a program or a folder");
    span(&format!("{table}.timeout"), timeout)
}

pub fn validate(
    Settings { health, imex, checks, prolog, epilog, stall, repair, reboot, .. }: &Settings,
) -> anyhow::Result<()> {
    span("health.interval", health.interval)?;
    span("health.driver_timeout", health.driver_timeout)?;
    span("health.settle_time", health.settle_time)?;
    span("health.unkillable_fault", health.unkillable_fault)?;
    span("health.unkillable_warning", health.unkillable_warning)?;
    failures("health.prolog_failures", health.prolog_failures)?;
    span("health.gpu_release_timeout", health.gpu_release_timeout)?;
    ensure!(imex.check || !imex.manage, "`imex.manage` needs `imex.check`");
    ensure!(!imex.restart.is_empty(), "`imex.restart` must be a program and its arguments");
    if let [program] = imex.restart.as_slice() {
        let is_one_word = !program.contains(' ') || std::path::Path::new(program).exists();
        ensure!(is_one_word, "no shell splits `imex.restart`, so write a list of the program and its arguments");
    }
    let is_address =
        |text: &String| (1..=MAX_ADDRESS_BYTES).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_graphic());
    ensure!(imex.address.iter().all(is_address), "`imex.address` must be an IP address or a host's name");
    span("imex.interval", imex.interval)?;
    span("imex.timeout", imex.timeout)?;
    prolog.iter().try_for_each(|hook| script("prolog", &hook.run, hook.timeout))?;
    epilog.iter().try_for_each(|hook| script("epilog", &hook.run, hook.timeout))?;
    if let Some(hook) = stall {
        script("stall", &hook.run, hook.timeout)?;
        ensure!(hook.timeout <= LONGEST_STALL_HOOK, "`stall.timeout` must be at most {LONGEST_STALL_HOOK}");
    }
    repair.iter().try_for_each(|hook| script("repair", &hook.run, hook.timeout))?;
    reboot.iter().try_for_each(|hook| script("reboot", &hook.run, hook.timeout))?;
    ensure!(checks.len() <= MAX_CHECKS, "there can be at most {MAX_CHECKS} checks");
    for (place, check @ Check { name, .. }) in checks.iter().enumerate() {
        ensure!(
            (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(|b| b.is_ascii_graphic()),
            "the name of check {} must be 1 to {MAX_NAME_BYTES} ASCII letters, digits or signs",
            place + 1
        );
        ensure!(checks[..place].iter().all(|other| other.name != *name), "two checks are named {name}");
        script(&format!("checks.{name}"), &check.run, check.timeout)?;
        span(&format!("checks.{name}.interval"), check.interval)?;
        failures(&format!("checks.{name}.failures"), check.failures)?;
    }
    Ok(())
}
