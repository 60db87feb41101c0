//! The components of a heterogeneous job or step: where one ends, and which options hold beyond it.

use rackem_console::exit::{Exit, Outcome};
use rackem_state::limits;
use rackem_text::excerpt;

use super::options::{Given, Options};
use super::values;

const SEPARATOR: &str = ":";

/// A component that does not give one of these has that of the one before it.
const INHERITED: &str = "job-name distribution exclude no-kill";
const INHERITED_BY_STEP: &str = "chdir export output error open-mode";

/// A job has only one of each of these. A `/` joins flags that set one thing.
const OF_JOB: &str = "account reservation time begin dependency kill-on-invalid-dep hold priority nice signal comment \
    wckey requeue/no-requeue clusters/cluster quiet test-only min-runtime grace fence-after start-timeout stall-timeout \
    mail-type mail-user notify \
    requeue-on max-attempts resize request-id";
/// And so has its script, or salloc's command.
const OF_SCRIPT: &str = "array wrap parsable wait ignore-pbs no-shell chdir export input open-mode container-image \
    container-mounts container-workdir container-name container-env container-mount-home/no-container-mount-home \
    container-remap-root/no-container-remap-root container-writable/container-readonly container-save";
const OF_STEP: &str = "jobid input pty label unbuffered kill-on-bad-exit wait mpi";

/// Cuts the command line at each lone `:`. Only under srun can a component have a command before that.
pub fn split(command: &str, mut last: Options) -> Outcome<Vec<Options>> {
    let mut components = Vec::new();
    while let Some(end) = last.words.iter().position(|word| word == SEPARATOR)
        && (end == 0 || command == "srun")
    {
        let rest = last.words.split_off(end).into_iter().skip(1);
        components.push(std::mem::replace(&mut last, Options::from_command_line(command, rest)?));
        check_count(components.len() + 1)?;
    }
    components.push(last);
    Ok(components)
}

pub fn check_count(count: usize) -> Outcome {
    match count > limits::ROLES {
        true => Err(Exit::bad_input(format!("there can be at most {} components", limits::ROLES))),
        false => Ok(()),
    }
}

/// The script or the command of sbatch or salloc, which follows the last component.
pub fn take_command(components: &mut [Options]) -> Vec<String> {
    components.last_mut().map(|last| std::mem::take(&mut last.words)).unwrap_or_default()
}

/// For sbatch and salloc.
pub fn settle_job(components: &mut [Options]) -> Outcome {
    share(components, &format!("{OF_JOB} {OF_SCRIPT}"))?;
    inherit(components, INHERITED);
    // As in Slurm, only the first's count. Generated scripts give each component its own.
    components.iter().skip(1).for_each(|later| later.mark_used("output error"));
    Ok(())
}

/// For srun. A component with no command has the next one that is given.
pub fn settle_step(components: &mut [Options]) -> Outcome {
    share(components, &format!("{OF_JOB} {OF_STEP}"))?;
    inherit(components, &format!("{INHERITED} {INHERITED_BY_STEP}"));
    for index in (1..components.len()).rev() {
        if components[index - 1].words.is_empty() {
            components[index - 1].words = components[index].words.clone();
        }
    }
    Ok(())
}

fn inherit(components: &mut [Options], names: &str) {
    for index in 1..components.len() {
        let (before, own) = components.split_at_mut(index);
        let (before, own) = (&before[index - 1], &mut own[0]);
        let memory = own.peek("mem mem-per-cpu mem-per-gpu").is_none().then_some("mem");
        for name in names.split_whitespace().chain(memory) {
            if own.peek(name).is_none() {
                own.replace(name, before.copies(name));
                own.mark_used(name);
            }
        }
    }
}

/// Gives every component each of these options, wherever it stands. The command line beats the script, as ever.
pub fn share(components: &mut [Options], entries: &str) -> Outcome {
    for names in entries.split_whitespace().map(|entry| entry.replace('/', " ")) {
        let mut givers = Vec::from_iter((0..).zip(&*components).filter_map(|(at, one)| Some((at, one.peek(&names)?))));
        let strongest = givers.iter().map(|(_, given)| given.source.precedence()).max();
        givers.retain(|(_, given)| Some(given.source.precedence()) == strongest);
        let Some(&(first, chosen)) = givers.first() else { continue };
        if let Some((index, rival)) = givers.iter().find(|(_, given)| !are_alike(given, chosen)) {
            let [own, other] = [*rival, chosen].map(written);
            return Err(rival.source.error(format_args!(
                "component {index} has {own} and component {first} has {other}, but one holds for all components"
            )));
        }
        let copies = components[first].copies(&names);
        for (index, component) in components.iter_mut().enumerate() {
            component.replace(&names, copies.clone());
            if index > 0 {
                component.mark_used(&names);
            }
        }
    }
    Ok(())
}

fn are_alike(one: &Given, other: &Given) -> bool {
    let limit = |given: &Given| values::time_limit(&given.value).ok().filter(|_| given.name() == "time");
    one.name() == other.name() && (one.value == other.value || limit(one).is_some_and(|one| Some(one) == limit(other)))
}

fn written(given: &Given) -> String {
    match given.value.as_str() {
        "" => format!("--{}", given.name()),
        value => format!("--{}={}", given.name(), excerpt(value, 60)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options;

    /// For each component, the values of these flags and then its words.
    fn read(line: &str, names: &str) -> String {
        let command = line.split(' ').next().unwrap();
        let settled = split(command, options::of(line).unwrap()).and_then(|mut all| {
            if command == "srun" { settle_step(&mut all) } else { settle_job(&mut all) }.map(|()| all)
        });
        let show = |one: &Options| {
            let values = names.split(' ').map(|name| one.text(name).unwrap_or("-".into()));
            Vec::from_iter(values.chain(one.words.clone())).join(" ")
        };
        settled.map_or_else(|exit| exit.message, |all| Vec::from_iter(all.iter().map(show)).join(" | "))
    }

    #[test]
    fn later_components_inherit_as_in_slurm() {
        for (line, names, expected) in [
            (
                "sbatch -N2 -pa --mem=1G -Jx : -Jy : s : t",
                "nodes partition mem job-name",
                "2 a 1G x | - - 1G y | - - 1G y s : t",
            ),
            ("sbatch --mem=1G : --mem-per-cpu=2G", "mem", "1G | -"),
            ("salloc -t60 : -t1:00:00 -d after:1", "time dependency", "60 after:1 | 60 after:1"),
            ("srun -n1 -o f : -n2 a -x : b", "ntasks output", "1 f a -x | 2 f a -x | - f b"),
        ] {
            assert_eq!(read(line, names), expected, "{line}");
        }
    }

    #[test]
    fn what_holds_for_all_cannot_differ() {
        for (line, expected) in [
            ("sbatch -A a : : -A b", "component 2 has --account=b and component 0 has --account=a"),
            ("sbatch --requeue : --no-requeue", "component 1 has --no-requeue and component 0 has --requeue"),
            ("srun --mpi=none a : --mpi=pmix b", "but one holds for all components"),
            (&format!("salloc{}", " :".repeat(128)), "at most 128 components"),
        ] {
            assert!(read(line, "time").contains(expected), "{line}: {}", read(line, "time"));
        }
    }
}
