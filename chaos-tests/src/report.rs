//! A run's figures, and a self-contained page with its timeline.

use std::collections::BTreeMap;
use std::fmt::Write;

use crate::History;
use crate::checkers::{Conclusion, Verdict};
use crate::history::{Answer, Micros, SECOND, Task, seconds};

const PIXELS_PER_SECOND: u64 = 24;
const ROW: usize = 22;
const LABELS: u64 = 110;
const VIOLATIONS_SHOWN: usize = 20;
const STYLE: &str = "body{font:14px sans-serif;margin:2em;color:#222}td,th{padding:2px 14px 2px 0;text-align:left}\
    h1::first-letter{text-transform:uppercase}.bad{color:#b00020;font-weight:bold}.scroll{overflow-x:auto;border:1px solid #ccc}svg text{font:11px sans-serif}\
    .key span{padding:1px 8px;margin-right:6px;color:#fff}";
const ENDINGS: [(&str, &str); 4] =
    [("succeeded", "#2e7d32"), ("failed", "#ef6c00"), ("stopped", "#607d8b"), ("killed", "#b00020")];

/// From each fault of this kind at the leader, while nothing else ailed the controllers, until any
/// client next had an answer that needed a quorum. Sorted.
fn failovers(history: &History, kind: &str) -> Vec<Micros> {
    let is_answered = |answer: &Answer| *answer != Answer::Unknown;
    let kills = history.faults.iter().filter(|fault| fault.kind == kind && fault.target.starts_with("the leader"));
    let mut times: Vec<_> = kills
        .filter_map(|kill| {
            // An answer may have been on its way.
            let later =
                history.calls.iter().filter(|call| call.end > kill.begin + SECOND / 20 && is_answered(&call.answer));
            let end = later.map(|call| call.end).min()?;
            let others =
                history.faults.iter().filter(|other| other.begin != kill.begin && other.harm == Default::default());
            let is_alone = others.into_iter().all(|other| other.begin > end || other.end + SECOND / 4 < kill.begin);
            is_alone.then_some(end - kill.begin)
        })
        .collect();
    times.sort_unstable();
    times
}

/// Each is a label and a value.
pub fn figures(history: &History) -> Vec<(String, String)> {
    let mut kinds = BTreeMap::<&str, usize>::new();
    history.faults.iter().for_each(|fault| *kinds.entry(&fault.kind).or_default() += 1);
    let kinds: Vec<_> = kinds.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
    let effects: Vec<_> = history.effects.iter().map(|(effect, count)| format!("{count} {effect}")).collect();
    let mut figures = vec![
        ("Time".into(), seconds(history.ended)),
        ("Faults".into(), format!("{}: {}", history.faults.len(), kinds.join(", "))),
        ("Leaders".into(), history.leaders.len().to_string()),
        (
            "Work".into(),
            format!(
                "{} calls, {} jobs, {} attempts, {} tasks",
                history.calls.len(),
                history.jobs.len(),
                history.attempts().len(),
                history.tasks.len()
            ),
        ),
    ];
    let preemptions = match history.setup.has_budgets {
        true => format!(
            "{}, with {} tasks warned",
            history.preemptions.len(),
            history.tasks.iter().filter(|task| task.warnings > 0).count()
        ),
        false => "0: an even seed has no budgets".into(),
    };
    figures.push(("Preemptions".into(), preemptions));
    figures.extend((!effects.is_empty()).then(|| ("Logged".into(), effects.join(", "))));
    for (kind, label) in [("kill", "Kills"), ("pause", "Pauses"), ("restart", "Restarts")] {
        if let times @ [.., longest] = &failovers(history, kind)[..] {
            let (median, longest) = (seconds(times[times.len() / 2]), seconds(*longest));
            figures.push((
                label.into(),
                format!(
                    "{} of the leader, with the next answer after {median} (median), {longest} (longest)",
                    times.len()
                ),
            ));
        }
    }
    figures
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

pub fn page(title: &str, history: &History, verdict: &Verdict) -> String {
    let (title, outcome) = (escaped(title), escaped(&verdict.summary()));
    let class = if matches!(verdict.conclusion(), Conclusion::Clean | Conclusion::Partial) { "" } else { " class=bad" };
    let mut page = format!(
        "<!doctype html><meta charset=utf-8><title>{title}</title><style>{STYLE}</style><h1{class}>{outcome}</h1><p><code>{title}</code><table>"
    );
    for (label, value) in figures(history) {
        let _ = write!(page, "<tr><th>{label}<td>{}", escaped(&value));
    }
    page += "</table><h2>Checkers</h2><table><tr><th>Checker<th>Promise<th>Judged<th>Violations<th>Excused";
    for (checker, findings) in verdict.rows() {
        let (class, count) =
            (if findings.violations.is_empty() { "" } else { " class=bad" }, findings.violations.len());
        let excused = Vec::from_iter(findings.excused.iter().map(|(excuse, count)| format!("{count} for {excuse}")));
        let _ = write!(
            page,
            "<tr{class}><td>{}<td>{}<td>{}<td>{count}<td>{}",
            checker.name,
            escaped(checker.promise),
            findings.judged,
            escaped(&excused.join("; "))
        );
        for violation in findings.violations.iter().take(VIOLATIONS_SHOWN) {
            let _ = write!(page, "<tr><td><td colspan=4>{}", escaped(violation));
        }
    }
    let key: String =
        ENDINGS.iter().map(|(ending, colour)| format!("<span style=background:{colour}>{ending}</span>")).collect();
    page + &format!(
        "</table><h2>Timeline</h2><p class=key>A node's row has a line for each GPU. Point at a bar for more. Tasks: {key}<div class=scroll>{}</div>",
        timeline(history)
    )
}

#[derive(Default)]
struct Drawing {
    svg: String,
    rows: usize,
}

impl Drawing {
    fn x(time: Micros) -> u64 {
        LABELS + time * PIXELS_PER_SECOND / SECOND
    }

    /// Begins a row, and gives its top.
    fn row(&mut self, label: &str) -> usize {
        self.rows += 1;
        let top = self.rows * ROW;
        let _ = write!(self.svg, "<text x=4 y={}>{}</text>", top + 14, escaped(label));
        top
    }

    fn bar(&mut self, (from, to): (Micros, Micros), (top, height): (usize, usize), colour: &str, title: &str) {
        let (x, width) = (Drawing::x(from), Drawing::x(to).saturating_sub(Drawing::x(from)).max(2));
        let _ = write!(
            self.svg,
            "<rect x={x} y={top} width={width} height={height} fill='{colour}'><title>{}</title></rect>",
            escaped(title)
        );
    }
}

fn ending(task: &Task) -> (&'static str, &'static str) {
    ENDINGS[match (task.exit, task.warned) {
        (Some(status), _) => usize::from(status != 0),
        (None, Some(_)) => 2,
        (None, None) => 3,
    }]
}

fn timeline(history: &History) -> String {
    let mut drawing = Drawing::default();
    for name in history.leaders.iter().map(|(_, name)| name).collect::<std::collections::BTreeSet<_>>() {
        let top = drawing.row(&format!("{name} leads"));
        let ends = history.leaders.iter().skip(1).map(|(from, _)| *from).chain([history.ended]);
        for ((from, _), to) in history.leaders.iter().zip(ends).filter(|((_, leader), _)| leader == name) {
            drawing.bar(
                (*from, to),
                (top + 3, ROW - 6),
                "#1565c0",
                &format!("{name}, the last to be elected, from {}", seconds(*from)),
            );
        }
    }
    for kind in history.faults.iter().map(|fault| &fault.kind).collect::<std::collections::BTreeSet<_>>() {
        let top = drawing.row(kind);
        for fault in history.faults.iter().filter(|fault| fault.kind == *kind) {
            let title = format!("{kind}, {}, {} to {}", fault.target, seconds(fault.begin), seconds(fault.end));
            drawing.bar((fault.begin, fault.end), (top + 3, ROW - 6), "#6a1b9a99", &title);
        }
    }
    for node in history.setup.racks.keys() {
        let top = drawing.row(node);
        let tasks = || history.tasks.iter().filter(|task| task.node == *node);
        let gpus: std::collections::BTreeSet<_> = tasks().flat_map(|task| &task.gpus).collect();
        for task in tasks() {
            let (how, colour) = ending(task);
            for line in gpus.iter().enumerate().filter(|(_, gpu)| task.gpus.contains(gpu)).map(|(line, _)| line) {
                drawing.bar(
                    (task.began, task.last_seen),
                    (top + 2 + line * 4, 3),
                    colour,
                    &format!("{task}, channel {}, {how}", task.channel),
                );
            }
        }
    }
    let (width, height, mut grid) = (Drawing::x(history.ended) + 20, (drawing.rows + 1) * ROW, String::new());
    for time in (0..history.ended).step_by(5 * SECOND as usize) {
        let x = Drawing::x(time);
        let _ = write!(
            grid,
            "<path d='M{x} 0V{height}' stroke='#ddd'></path><text x={} y=12>{} s</text>",
            x + 3,
            time / SECOND
        );
    }
    format!("<svg width={width} height={height}>{grid}{}</svg>", drawing.svg)
}
